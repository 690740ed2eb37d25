builtin.module attributes {gaia.after = "skip-padding for opencl-cpu"} {
  func.func @spectrum(%0: tensor<2x8xf32>) -> tensor<2x9xf32> {
    %1 = tensorop.constant dense [(1.0, 0.0), (0.70710677, -0.70710677), (6.123234e-17, -1.0), (-0.70710677, -0.70710677), (-1.0, 0.0)] : tensor<5xcomplex<f32>>
    %2 = opnode.fused parallel = 1 members = fft : tensor<2x4xcomplex<f32>> (%3: !opnode.below<2>) {
      %4 = opnode.load %0[%3, 0] : f32
      %5 = opnode.load %0[%3, 1] : f32
      %6 = opnode.load %0[%3, 2] : f32
      %7 = opnode.load %0[%3, 3] : f32
      %8 = opnode.load %0[%3, 4] : f32
      %9 = opnode.load %0[%3, 5] : f32
      %10 = opnode.load %0[%3, 6] : f32
      %11 = opnode.load %0[%3, 7] : f32
      %12 = opnode.apply add %4, %8 : f32
      %13 = opnode.apply add %5, %9 : f32
      %14 = opnode.apply sub %4, %8 : f32
      %15 = opnode.apply sub %5, %9 : f32
      %16 = opnode.apply add %6, %10 : f32
      %17 = opnode.apply add %7, %11 : f32
      %18 = opnode.apply sub %6, %10 : f32
      %19 = opnode.apply sub %7, %11 : f32
      %20 = opnode.apply add %12, %16 : f32
      %21 = opnode.apply add %13, %17 : f32
      %22 = opnode.apply sub %12, %16 : f32
      %23 = opnode.apply sub %13, %17 : f32
      %24 = opnode.apply neg %18 : f32
      %25 = opnode.apply add %14, %19 : f32
      %26 = opnode.apply add %15, %24 : f32
      %27 = opnode.apply sub %14, %19 : f32
      %28 = opnode.apply sub %15, %24 : f32
      opnode.store %20[%3, 0, 0] output = 0
      opnode.store %21[%3, 0, 1] output = 0
      opnode.store %25[%3, 1, 0] output = 0
      opnode.store %26[%3, 1, 1] output = 0
      opnode.store %22[%3, 2, 0] output = 0
      opnode.store %23[%3, 2, 1] output = 0
      opnode.store %27[%3, 3, 0] output = 0
      opnode.store %28[%3, 3, 1] output = 0
    }
    %29 = tensorop.constant dense [1.0, 2.0, 3.0, 4.0, 5.0] : tensor<5xf32>
    %30 = opnode.fused parallel = 2 members = "fft abs mul" : tensor<2x5xf32> (%31: !opnode.below<2>, %32: !opnode.below<5>) {
      %33 = opnode.load %2[%31, (%32 mod 4), 0] : f32
      %34 = opnode.load %2[%31, ((-%32) mod 4), 0] : f32
      %35 = opnode.apply add %33, %34 : f32
      %36 = opnode.apply sub %33, %34 : f32
      %37 = opnode.load %1[%32, 1] : f32
      %38 = opnode.load %2[%31, (%32 mod 4), 1] : f32
      %39 = opnode.load %2[%31, ((-%32) mod 4), 1] : f32
      %40 = opnode.apply neg %39 : f32
      %41 = opnode.apply sub %38, %40 : f32
      %42 = opnode.load %1[%32, 0] : f32
      %43 = opnode.apply mul %41, %42 : f32
      %44 = opnode.apply fma %36, %37, %43 : f32
      %45 = opnode.apply add %35, %44 : f32
      %46 = opnode.literal 0.5 : f32
      %47 = opnode.apply mul %45, %46 : f32
      %48 = opnode.apply add %38, %40 : f32
      %49 = opnode.apply neg %41 : f32
      %50 = opnode.apply mul %36, %42 : f32
      %51 = opnode.apply fma %49, %37, %50 : f32
      %52 = opnode.apply neg %51 : f32
      %53 = opnode.apply add %48, %52 : f32
      %54 = opnode.apply mul %53, %46 : f32
      %55 = opnode.apply hypot %47, %54 : f32
      %56 = opnode.load %29[%32] : f32
      %57 = opnode.apply mul %55, %56 : f32
      opnode.store %57[%31, %32] output = 0
    }
    %58 = opnode.fused parallel = 2 members = "transpose slice transpose reshape broadcast reshape concat constant constant gt select argsort argsort" : tensor<2x9xi32> (%59: !opnode.below<2>, %60: !opnode.below<9>) {
      %61 = opnode.index [%60] : i32
      %62 = opnode.literal 0 : i32
      %63 = opnode.holds [] if (%60 >= 5) : i1
      %64 = opnode.load %0[0, %60 * 2 - 10] if (%60 >= 5) : f32
      %65 = opnode.literal 0.0 : f32
      %66 = opnode.load %30[%59, %60] if (%60 < 5) : f32
      %67 = opnode.apply select %63, %64, %66 : f32
      %68 = opnode.literal 1.0 : f32
      %69 = opnode.apply gt %67, %68 : i1
      %70 = opnode.index [%60] : i64
      %71 = opnode.apply cast %70 : f32
      %72 = opnode.apply mul %71, %68 : f32
      %73 = opnode.apply add %72, %65 : f32
      %74 = opnode.apply select %69, %67, %73 : f32
      %75 = opnode.apply ne %74, %74 : i1
      %76 = opnode.literal 2147483646 : i32
      %77 = opnode.apply lt %74, %65 : i1
      %78 = opnode.apply abs %74 : f32
      %79 = opnode.apply bitcast %78 : i32
      %80 = opnode.apply neg %79 : i32
      %81 = opnode.apply select %77, %80, %79 : i32
      %82 = opnode.apply select %75, %76, %81 : i32
      %83 = opnode.loop %62 : i32 (%84: !opnode.below<9>, %85: i32) {
        %86 = opnode.holds [] if (%60 - %84 >= 1) : i1
        %87 = opnode.holds [] if (%84 >= 5) : i1
        %88 = opnode.load %0[0, %84 * 2 - 10] if (%84 >= 5) : f32
        %89 = opnode.load %30[%59, %84] if (%84 < 5) : f32
        %90 = opnode.apply select %87, %88, %89 : f32
        %91 = opnode.apply gt %90, %68 : i1
        %92 = opnode.index [%84] : i64
        %93 = opnode.apply cast %92 : f32
        %94 = opnode.apply mul %93, %68 : f32
        %95 = opnode.apply add %94, %65 : f32
        %96 = opnode.apply select %91, %90, %95 : f32
        %97 = opnode.apply ne %96, %96 : i1
        %98 = opnode.apply lt %96, %65 : i1
        %99 = opnode.apply abs %96 : f32
        %100 = opnode.apply bitcast %99 : i32
        %101 = opnode.apply neg %100 : i32
        %102 = opnode.apply select %98, %101, %100 : i32
        %103 = opnode.apply select %97, %76, %102 : i32
        %104 = opnode.apply le %103, %82 : i1
        %105 = opnode.apply lt %103, %82 : i1
        %106 = opnode.apply select %86, %104, %105 : i1
        %107 = opnode.apply cast %106 : i32
        %108 = opnode.apply add %85, %107 : i32
        opnode.yield %108
      }
      %109 = opnode.apply add %62, %83 : i32
      %110 = opnode.position %109 : !opnode.below<9>
      opnode.store %61[%59, %110] output = 0
    }
    %111 = opnode.fused parallel = 2 members = "transpose slice transpose reshape broadcast reshape concat constant constant gt select argsort constant reshape wrap_index wrap_index constant mul add reshape gather" : tensor<2x9xf32> (%112: !opnode.below<2>, %113: !opnode.below<9>) {
      %114 = opnode.index [%112] : i64
      %115 = opnode.literal 9 : i64
      %116 = opnode.apply mul %114, %115 : i64
      %117 = opnode.load %58[%112, %113] : i32
      %118 = opnode.apply cast %117 : i64
      %119 = opnode.position %118 : !opnode.below<9>
      %120 = opnode.index [%119] : i64
      %121 = opnode.apply add %116, %120 : i64
      %122 = opnode.position %121 : !opnode.below<18>
      %123 = opnode.holds [] if ((%122 mod 9) >= 5) : i1
      %124 = opnode.load %0[0, (%122 mod 9) * 2 - 10] if ((%122 mod 9) >= 5) : f32
      %125 = opnode.literal 0.0 : f32
      %126 = opnode.load %30[(%122 floordiv 9), (%122 mod 9)] if ((%122 mod 9) < 5) : f32
      %127 = opnode.apply select %123, %124, %126 : f32
      %128 = opnode.literal 1.0 : f32
      %129 = opnode.apply gt %127, %128 : i1
      %130 = opnode.index [(%122 mod 9)] : i64
      %131 = opnode.apply cast %130 : f32
      %132 = opnode.apply mul %131, %128 : f32
      %133 = opnode.apply add %132, %125 : f32
      %134 = opnode.apply select %129, %127, %133 : f32
      opnode.store %134[%112, %113] output = 0
    }
    func.return %111 : tensor<2x9xf32>
  }
}
