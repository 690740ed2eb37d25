builtin.module attributes {gaia.target = "sm_90a", gpu.container_module} {
  "gpu.module"() <{sym_name = "kernels"}> ({
    "gpu.func"() <{function_type = (memref<128x64xf16>, memref<64x64xf16>, memref<64xf16>, memref<128x64xf16>, !kernel.tensor_map, !kernel.tensor_map) -> (), kernel}> ({
    ^bb0(%0: memref<128x64xf16>, %1: memref<64x64xf16>, %2: memref<64xf16>, %3: memref<128x64xf16>, %map: !kernel.tensor_map, %map_1: !kernel.tensor_map):
      kernel.overlap allow_later
      %4 = kernel.id thread : i32
      %5 = kernel.id group : i32
      %6 = kernel.shared offset = 0 : memref<3x64x64xf16>
      %7 = kernel.shared offset = 24576 : memref<3x64x16xf16>
      %8 = kernel.private : memref<1xi32>
      %9 = kernel.private : memref<1xi32>
      %10 = kernel.literal 0 : i32
      kernel.store %10, %8, %10
      kernel.store %10, %9, %10
      %11 = kernel.literal 128 : i32
      %12 = kernel.apply ge %4, %11 : i1
      %13 = kernel.apply le %4, %11 : i1
      %14 = kernel.apply and %12, %13 : i1
      scf.if %14 {
        kernel.prefetch_map %map
        kernel.prefetch_map %map_1
      }
      %15 = kernel.shared offset = 30720 : memref<3xui64>
      %16 = kernel.shared offset = 30752 : memref<3xui64>
      %17 = kernel.apply le %4, %10 : i1
      scf.if %17 {
        kernel.signal_init %15, %10 arrivals = 1
        kernel.signal_init %16, %10 arrivals = 4
        %18 = kernel.literal 1 : i32
        kernel.signal_init %15, %18 arrivals = 1
        kernel.signal_init %16, %18 arrivals = 4
        %19 = kernel.literal 2 : i32
        kernel.signal_init %15, %19 arrivals = 1
        kernel.signal_init %16, %19 arrivals = 4
      }
      kernel.order copy_engine
      kernel.barrier
      kernel.overlap await_earlier
      scf.if %12 {
        scf.if %13 {
          %20 = kernel.literal 1 : i32
          scf.for %21 = %10 to %20 step %20 : i32 {
            %22 = kernel.load %8, %10 : i32
            %23 = kernel.load %9, %10 : i32
            %24 = kernel.literal 2 : i32
            %25 = kernel.apply ge %22, %24 : i1
            %26 = kernel.apply plus %22, %20 : i32
            %27 = kernel.apply select %25, %10, %26 : i32
            %28 = kernel.apply xor %23, %20 : i32
            %29 = kernel.apply select %25, %28, %23 : i32
            kernel.store %27, %8, %10
            kernel.store %29, %9, %10
            %30 = kernel.literal -1 : i32
            %31 = kernel.apply times %23, %30 : i32
            %32 = kernel.apply plus %31, %20 : i32
            kernel.signal_wait %16, %22, %32
            kernel.signal_arrive %15, %22 bytes = 10240
            %33 = kernel.literal 4096 : i32
            %34 = kernel.apply times %22, %33 : i32
            %35 = kernel.apply convert %5 : ui32
            %36 = kernel.literal 2 : ui32
            %37 = kernel.apply remainder %35, %36 : ui32
            %38 = kernel.apply convert %37 : i32
            %39 = kernel.literal 64 : i32
            %40 = kernel.apply times %38, %39 : i32
            kernel.bulk_copy %15, %22, %map, %6, %34, %10, %40
            %41 = kernel.literal 1024 : i32
            %42 = kernel.apply times %22, %41 : i32
            %43 = kernel.apply quotient %35, %36 : ui32
            %44 = kernel.apply convert %43 : i32
            %45 = kernel.literal 16 : i32
            %46 = kernel.apply times %44, %45 : i32
            kernel.bulk_copy %15, %22, %map_1, %7, %42, %46, %10
          } {unroll = 1 : i64}
        }
      } else {
        %47 = kernel.literal 0.0 : f32
        %48 = kernel.pack %47, %47, %47, %47, %47, %47, %47, %47 : vector<8xf32>
        %49 = kernel.literal 1 : i32
        %50 = scf.for %51 = %10 to %49 step %49 iter_args(%52 = %48) -> (vector<8xf32>) : i32 {
          %53 = kernel.load %8, %10 : i32
          %54 = kernel.load %9, %10 : i32
          %55 = kernel.literal 2 : i32
          %56 = kernel.apply ge %53, %55 : i1
          %57 = kernel.apply plus %53, %49 : i32
          %58 = kernel.apply select %56, %10, %57 : i32
          %59 = kernel.apply xor %54, %49 : i32
          %60 = kernel.apply select %56, %59, %54 : i32
          kernel.store %58, %8, %10
          kernel.store %60, %9, %10
          kernel.signal_wait %15, %53, %54
          %61 = kernel.pick %52 lanes = [0, 1, 4, 5, 2, 3, 6, 7] : vector<8xf32>
          %62 = kernel.shared_address %6 : ui32
          %63 = kernel.literal 262143 : ui32
          %64 = kernel.apply and %62, %63 : ui32
          %65 = kernel.literal 4 : ui32
          %66 = kernel.apply shr %64, %65 : ui32
          %67 = kernel.literal 512 : i32
          %68 = kernel.apply times %53, %67 : i32
          %69 = kernel.apply convert %68 : ui32
          %70 = kernel.apply plus %66, %69 : ui32
          %71 = kernel.literal 65536 : ui32
          %72 = kernel.apply plus %70, %71 : ui32
          %73 = kernel.apply convert %72 : ui64
          %74 = kernel.literal 4611686293305294848 : ui64
          %75 = kernel.apply or %73, %74 : ui64
          %76 = kernel.literal 65538 : ui32
          %77 = kernel.apply plus %70, %76 : ui32
          %78 = kernel.apply convert %77 : ui64
          %79 = kernel.apply or %78, %74 : ui64
          %80 = kernel.literal 65540 : ui32
          %81 = kernel.apply plus %70, %80 : ui32
          %82 = kernel.apply convert %81 : ui64
          %83 = kernel.apply or %82, %74 : ui64
          %84 = kernel.literal 65542 : ui32
          %85 = kernel.apply plus %70, %84 : ui32
          %86 = kernel.apply convert %85 : ui64
          %87 = kernel.apply or %86, %74 : ui64
          %88 = kernel.mma_begin %61 : vector<8xf32>
          %89 = kernel.shared_address %7 : ui32
          %90 = kernel.apply and %89, %63 : ui32
          %91 = kernel.apply shr %90, %65 : ui32
          %92 = kernel.apply times %53, %11 : i32
          %93 = kernel.apply convert %92 : ui32
          %94 = kernel.apply plus %91, %93 : ui32
          %95 = kernel.literal 8388608 : ui32
          %96 = kernel.apply plus %94, %95 : ui32
          %97 = kernel.apply convert %96 : ui64
          %98 = kernel.literal 13835058124001640448 : ui64
          %99 = kernel.apply or %97, %98 : ui64
          %100 = kernel.group_mma f16 %88, %75, %99 transpose_right = true : vector<8xf32>
          %101 = kernel.literal 8388640 : ui32
          %102 = kernel.apply plus %94, %101 : ui32
          %103 = kernel.apply convert %102 : ui64
          %104 = kernel.apply or %103, %98 : ui64
          %105 = kernel.group_mma f16 %100, %79, %104 transpose_right = true : vector<8xf32>
          %106 = kernel.literal 8388672 : ui32
          %107 = kernel.apply plus %94, %106 : ui32
          %108 = kernel.apply convert %107 : ui64
          %109 = kernel.apply or %108, %98 : ui64
          %110 = kernel.group_mma f16 %105, %83, %109 transpose_right = true : vector<8xf32>
          %111 = kernel.literal 8388704 : ui32
          %112 = kernel.apply plus %94, %111 : ui32
          %113 = kernel.apply convert %112 : ui64
          %114 = kernel.apply or %113, %98 : ui64
          %115 = kernel.group_mma f16 %110, %87, %114 transpose_right = true : vector<8xf32>
          kernel.order mma_commit
          %116 = kernel.pick %115 lanes = [0, 1, 4, 5, 2, 3, 6, 7] : vector<8xf32>
          %117 = kernel.mma_wait %116 pending = 1 : vector<8xf32>
          %118 = kernel.apply le %53, %10 : i1
          %119 = kernel.literal -1 : i32
          %120 = kernel.apply plus %53, %119 : i32
          %121 = kernel.apply select %118, %55, %120 : i32
          kernel.order subgroup
          %122 = kernel.literal false : i1
          scf.if %122 {
            kernel.signal_arrive %16, %121
          }
          scf.yield %117 : vector<8xf32>
        } {unroll = 1 : i64}
        %123 = kernel.mma_wait %50 pending = 0 : vector<8xf32>
        %124 = kernel.load %8, %10 : i32
        %125 = kernel.load %9, %10 : i32
        %126 = kernel.apply le %124, %10 : i1
        %127 = kernel.literal -1 : i32
        %128 = kernel.apply plus %124, %127 : i32
        %129 = kernel.literal 2 : i32
        %130 = kernel.apply select %126, %129, %128 : i32
        kernel.order subgroup
        %131 = kernel.apply convert %4 : ui32
        %132 = kernel.literal 32 : ui32
        %133 = kernel.apply remainder %131, %132 : ui32
        %134 = kernel.apply convert %133 : i32
        %135 = kernel.apply le %134, %10 : i1
        scf.if %135 {
          kernel.signal_arrive %16, %130
        }
        %136 = kernel.mma_wait %123 pending = 0 : vector<8xf32>
        %137 = kernel.apply add %136, %47 : vector<8xf32>
        %138 = kernel.literal 4 : ui32
        %139 = kernel.apply remainder %131, %138 : ui32
        %140 = kernel.apply convert %139 : i32
        %141 = kernel.apply times %140, %129 : i32
        %142 = kernel.apply convert %5 : ui32
        %143 = kernel.literal 2 : ui32
        %144 = kernel.apply quotient %142, %143 : ui32
        %145 = kernel.apply convert %144 : i32
        %146 = kernel.literal 16 : i32
        %147 = kernel.apply times %145, %146 : i32
        %148 = kernel.apply plus %141, %147 : i32
        %149 = kernel.load %2, %148 : vector<2xf32>
        %150 = kernel.load %2, %148 displacement = 8 : vector<2xf32>
        %151 = kernel.pack %149, %150 : vector<4xf32>
        %152 = kernel.pick %151 lanes = [0, 1, 2, 3, 0, 1, 2, 3] : vector<8xf32>
        %153 = kernel.apply add %137, %152 : vector<8xf32>
        %154 = kernel.apply max %153, %47 : vector<8xf32>
        %155 = kernel.pick %154 lanes = [0, 1] : vector<2xf32>
        %156 = kernel.apply remainder %142, %143 : ui32
        %157 = kernel.apply convert %156 : i32
        %158 = kernel.literal 4096 : i32
        %159 = kernel.apply times %157, %158 : i32
        %160 = kernel.apply quotient %131, %138 : ui32
        %161 = kernel.apply convert %160 : i32
        %162 = kernel.apply convert %161 : ui32
        %163 = kernel.literal 8 : ui32
        %164 = kernel.apply remainder %162, %163 : ui32
        %165 = kernel.apply convert %164 : i32
        %166 = kernel.literal 64 : i32
        %167 = kernel.apply times %165, %166 : i32
        %168 = kernel.apply quotient %131, %132 : ui32
        %169 = kernel.apply convert %168 : i32
        %170 = kernel.literal 1024 : i32
        %171 = kernel.apply times %169, %170 : i32
        %172 = kernel.apply plus %159, %141 : i32
        %173 = kernel.apply plus %172, %167 : i32
        %174 = kernel.apply plus %173, %147 : i32
        %175 = kernel.apply plus %174, %171 : i32
        kernel.store %155, %3, %175
        %176 = kernel.pick %154 lanes = [2, 3] : vector<2xf32>
        kernel.store %176, %3, %175 displacement = 8
        %177 = kernel.pick %154 lanes = [4, 5] : vector<2xf32>
        kernel.store %177, %3, %175 displacement = 512
        %178 = kernel.pick %154 lanes = [6, 7] : vector<2xf32>
        kernel.store %178, %3, %175 displacement = 520
      }
      "gpu.return"() : () -> ()
    }) {sym_name = "gaia_matmul_constant_add_max", gpu.known_block_size = array<i32: 256, 1, 1>, gpu.known_grid_size = array<i32: 8, 1, 1>, gaia.occupancy = 1 : i64, gaia.shared = 30776 : i64, gaia.overlaps} : () -> ()
  }) : () -> ()
  func.func @layer(%0: memref<128x64xf16>, %1: memref<64x64xf16>, %2: memref<64xf16>) -> memref<128x64xf16> {
    %c30776 = arith.constant 30776 : i32
    %c256 = arith.constant 256 : index
    %c1 = arith.constant 1 : index
    %c8 = arith.constant 8 : index
    %3 = memref.alloc() : memref<128x64xf16>
    %4 = kernel.describe %0 offset = 0 sizes = [64, 128] strides = [1, 64] box = [64, 64] swizzle = 128 : !kernel.tensor_map
    %5 = kernel.describe %1 offset = 0 sizes = [64, 64] strides = [1, 64] box = [16, 64] swizzle = 32 : !kernel.tensor_map
    "gpu.launch_func"(%c8, %c1, %c1, %c256, %c1, %c1, %c30776, %0, %1, %2, %3, %4, %5) <{kernel = @kernels::@gaia_matmul_constant_add_max, operandSegmentSizes = array<i32: 0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 1, 6, 0>}> : (index, index, index, index, index, index, i32, memref<128x64xf16>, memref<64x64xf16>, memref<64xf16>, memref<128x64xf16>, !kernel.tensor_map, !kernel.tensor_map) -> ()
    func.return %3 : memref<128x64xf16>
  }
}
