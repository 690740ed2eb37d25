builtin.module attributes {gaia.target = "opencl-cpu"} {
  kernel.func @constant_mod_scatter grid = [1] group = [1] outputs = 1 (%0: memref<12xi32>, %1: memref<5xi32>) {
    %2 = kernel.literal 12 : i32
    %3 = kernel.literal 0 : i32
    %4 = kernel.literal 1 : i32
    scf.for %5 = %3 to %2 step %4 : i32 {
      %6 = kernel.literal 0 : i32
      %7 = kernel.load %0, %5 : i32
      %8 = kernel.literal 5 : i32
      %9 = kernel.literal false : i1
      %10 = kernel.apply remainder %7, %8 : i32
      %11 = kernel.apply ne %10, %6 : i1
      %12 = kernel.apply lt %10, %6 : i1
      %13 = kernel.apply ne %12, %9 : i1
      %14 = kernel.apply and %11, %13 : i1
      %15 = kernel.apply add %10, %8 : i32
      %16 = kernel.apply select %14, %15, %10 : i32
      %17 = kernel.apply max %16, %6 : i32
      %18 = kernel.literal 4 : i32
      %19 = kernel.apply min %17, %18 : i32
      %20 = kernel.load %1, %19 : i32
      %21 = kernel.apply add %20, %7 : i32
      kernel.store %21, %1, %19
    }
  }
  kernel.func @gather_splat_mul_scan grid = [1] group = [1] outputs = 1 (%0: memref<12xi32>, %1: memref<10xf32>, %2: f32, %3: memref<12xf32>) {
    %4 = kernel.literal 0 : i32
    %5 = kernel.literal true : i1
    %6 = kernel.load %0, %4 : vector<8xi32>
    %7 = kernel.load %0, %4 displacement = 8 : vector<4xi32>
    %8 = kernel.pack %6, %7 : vector<12xi32>
    %9 = kernel.literal -10 : i32
    %10 = kernel.apply ge %8, %9 : vector<12xi1>
    %11 = kernel.literal 10 : i32
    %12 = kernel.apply lt %8, %11 : vector<12xi1>
    %13 = kernel.apply and %10, %12 : vector<12xi1>
    %14 = kernel.apply not %13 : vector<12xi1>
    %15 = kernel.pick %14 lanes = [0, 1, 2, 3, 4, 5] : vector<6xi1>
    %16 = kernel.pick %14 lanes = [6, 7, 8, 9, 10, 11] : vector<6xi1>
    %17 = kernel.apply or %15, %16 : vector<6xi1>
    %18 = kernel.pick %17 lanes = [0, 1, 2] : vector<3xi1>
    %19 = kernel.pick %17 lanes = [3, 4, 5] : vector<3xi1>
    %20 = kernel.apply or %18, %19 : vector<3xi1>
    %21 = kernel.pick %20 lanes = [0, 1] : vector<2xi1>
    %22 = kernel.pick %20 lanes = [1, 2] : vector<2xi1>
    %23 = kernel.apply or %21, %22 : vector<2xi1>
    %24 = kernel.pick %23 lanes = [0] : i1
    %25 = kernel.pick %23 lanes = [1] : i1
    %26 = kernel.apply or %24, %25 : i1
    scf.if %26 {
      kernel.trap message = "an index is out of bounds for an axis of size 10"
    }
    %27 = kernel.apply lt %8, %4 : vector<12xi1>
    %28 = kernel.apply add %8, %11 : vector<12xi32>
    %29 = kernel.apply select %27, %28, %8 : vector<12xi32>
    %30 = kernel.apply max %29, %4 : vector<12xi32>
    %31 = kernel.literal 9 : i32
    %32 = kernel.apply min %30, %31 : vector<12xi32>
    %33 = kernel.pick %32 lanes = [0] : i32
    %34 = kernel.load %1, %33 : f32
    %35 = kernel.pick %32 lanes = [1] : i32
    %36 = kernel.load %1, %35 : f32
    %37 = kernel.pick %32 lanes = [2] : i32
    %38 = kernel.load %1, %37 : f32
    %39 = kernel.pick %32 lanes = [3] : i32
    %40 = kernel.load %1, %39 : f32
    %41 = kernel.pick %32 lanes = [4] : i32
    %42 = kernel.load %1, %41 : f32
    %43 = kernel.pick %32 lanes = [5] : i32
    %44 = kernel.load %1, %43 : f32
    %45 = kernel.pick %32 lanes = [6] : i32
    %46 = kernel.load %1, %45 : f32
    %47 = kernel.pick %32 lanes = [7] : i32
    %48 = kernel.load %1, %47 : f32
    %49 = kernel.pick %32 lanes = [8] : i32
    %50 = kernel.load %1, %49 : f32
    %51 = kernel.pick %32 lanes = [9] : i32
    %52 = kernel.load %1, %51 : f32
    %53 = kernel.pick %32 lanes = [10] : i32
    %54 = kernel.load %1, %53 : f32
    %55 = kernel.pick %32 lanes = [11] : i32
    %56 = kernel.load %1, %55 : f32
    %57 = kernel.pack %34, %36, %38, %40, %42, %44, %46, %48, %50, %52, %54, %56 : vector<12xf32>
    %58 = kernel.apply mul %57, %2 : vector<12xf32>
    %59 = kernel.literal false : i1
    %60 = kernel.pack %59, %5, %59, %5, %59, %5, %59, %5, %59, %5, %59, %5 : vector<12xi1>
    %61 = kernel.pick %58 lanes = [0, 0, 2, 2, 4, 4, 6, 6, 8, 8, 10, 10] : vector<12xf32>
    %62 = kernel.apply add %61, %58 : vector<12xf32>
    %63 = kernel.apply select %60, %62, %58 : vector<12xf32>
    %64 = kernel.pack %59, %59, %5, %5, %59, %59, %5, %5, %59, %59, %5, %5 : vector<12xi1>
    %65 = kernel.pick %63 lanes = [0, 1, 1, 1, 4, 5, 5, 5, 8, 9, 9, 9] : vector<12xf32>
    %66 = kernel.apply add %65, %63 : vector<12xf32>
    %67 = kernel.apply select %64, %66, %63 : vector<12xf32>
    %68 = kernel.pack %59, %59, %59, %59, %5, %5, %5, %5, %59, %59, %59, %59 : vector<12xi1>
    %69 = kernel.pick %67 lanes = [0, 1, 2, 3, 3, 3, 3, 3, 8, 9, 10, 11] : vector<12xf32>
    %70 = kernel.apply add %69, %67 : vector<12xf32>
    %71 = kernel.apply select %68, %70, %67 : vector<12xf32>
    %72 = kernel.pack %59, %59, %59, %59, %59, %59, %59, %59, %5, %5, %5, %5 : vector<12xi1>
    %73 = kernel.pick %71 lanes = [0, 1, 2, 3, 4, 5, 6, 7, 7, 7, 7, 7] : vector<12xf32>
    %74 = kernel.apply add %73, %71 : vector<12xf32>
    %75 = kernel.apply select %72, %74, %71 : vector<12xf32>
    %76 = kernel.pick %75 lanes = [0, 1, 2, 3, 4, 5, 6, 7] : vector<8xf32>
    kernel.store %76, %3, %4
    %77 = kernel.pick %75 lanes = [8, 9, 10, 11] : vector<4xf32>
    kernel.store %77, %3, %4 displacement = 8
  }
  kernel.func @argmax grid = [1] group = [1] outputs = 1 (%0: memref<10xf32>, %1: memref<i64>) {
    %2 = kernel.literal 0 : i32
    %3 = kernel.load %0, %2 : vector<8xf32>
    %4 = kernel.load %0, %2 displacement = 8 : vector<2xf32>
    %5 = kernel.pack %3, %4 : vector<10xf32>
    %6 = kernel.pack %2, %2, %2, %2, %2, %2, %2, %2, %2, %2 : vector<10xi32>
    %7 = kernel.literal 1 : i32
    %8 = kernel.literal 2 : i32
    %9 = kernel.literal 3 : i32
    %10 = kernel.literal 4 : i32
    %11 = kernel.literal 5 : i32
    %12 = kernel.literal 6 : i32
    %13 = kernel.literal 7 : i32
    %14 = kernel.literal 8 : i32
    %15 = kernel.literal 9 : i32
    %16 = kernel.pack %2, %7, %8, %9, %10, %11, %12, %13, %14, %15 : vector<10xi32>
    %17 = kernel.apply plus %6, %16 : vector<10xi32>
    %18 = kernel.pick %5 lanes = [0, 1, 2, 3, 4] : vector<5xf32>
    %19 = kernel.pick %17 lanes = [0, 1, 2, 3, 4] : vector<5xi32>
    %20 = kernel.pick %5 lanes = [5, 6, 7, 8, 9] : vector<5xf32>
    %21 = kernel.pick %17 lanes = [5, 6, 7, 8, 9] : vector<5xi32>
    %22 = kernel.apply gt %18, %20 : vector<5xi1>
    %23 = kernel.apply eq %18, %20 : vector<5xi1>
    %24 = kernel.apply ne %18, %18 : vector<5xi1>
    %25 = kernel.apply eq %20, %20 : vector<5xi1>
    %26 = kernel.apply and %24, %25 : vector<5xi1>
    %27 = kernel.apply or %22, %26 : vector<5xi1>
    %28 = kernel.apply ne %20, %20 : vector<5xi1>
    %29 = kernel.apply and %24, %28 : vector<5xi1>
    %30 = kernel.apply or %23, %29 : vector<5xi1>
    %31 = kernel.apply lt %19, %21 : vector<5xi1>
    %32 = kernel.apply and %30, %31 : vector<5xi1>
    %33 = kernel.apply or %27, %32 : vector<5xi1>
    %34 = kernel.apply select %33, %18, %20 : vector<5xf32>
    %35 = kernel.apply select %33, %19, %21 : vector<5xi32>
    %36 = kernel.pick %34 lanes = [4] : f32
    %37 = kernel.pick %35 lanes = [4] : i32
    %38 = kernel.pick %34 lanes = [0, 1] : vector<2xf32>
    %39 = kernel.pick %35 lanes = [0, 1] : vector<2xi32>
    %40 = kernel.pick %34 lanes = [2, 3] : vector<2xf32>
    %41 = kernel.pick %35 lanes = [2, 3] : vector<2xi32>
    %42 = kernel.apply gt %38, %40 : vector<2xi1>
    %43 = kernel.apply eq %38, %40 : vector<2xi1>
    %44 = kernel.apply ne %38, %38 : vector<2xi1>
    %45 = kernel.apply eq %40, %40 : vector<2xi1>
    %46 = kernel.apply and %44, %45 : vector<2xi1>
    %47 = kernel.apply or %42, %46 : vector<2xi1>
    %48 = kernel.apply ne %40, %40 : vector<2xi1>
    %49 = kernel.apply and %44, %48 : vector<2xi1>
    %50 = kernel.apply or %43, %49 : vector<2xi1>
    %51 = kernel.apply lt %39, %41 : vector<2xi1>
    %52 = kernel.apply and %50, %51 : vector<2xi1>
    %53 = kernel.apply or %47, %52 : vector<2xi1>
    %54 = kernel.apply select %53, %38, %40 : vector<2xf32>
    %55 = kernel.apply select %53, %39, %41 : vector<2xi32>
    %56 = kernel.pick %54 lanes = [0] : f32
    %57 = kernel.pick %55 lanes = [0] : i32
    %58 = kernel.pick %54 lanes = [1] : f32
    %59 = kernel.pick %55 lanes = [1] : i32
    %60 = kernel.apply gt %56, %58 : i1
    %61 = kernel.apply eq %56, %58 : i1
    %62 = kernel.apply ne %56, %56 : i1
    %63 = kernel.apply eq %58, %58 : i1
    %64 = kernel.apply and %62, %63 : i1
    %65 = kernel.apply or %60, %64 : i1
    %66 = kernel.apply ne %58, %58 : i1
    %67 = kernel.apply and %62, %66 : i1
    %68 = kernel.apply or %61, %67 : i1
    %69 = kernel.apply lt %57, %59 : i1
    %70 = kernel.apply and %68, %69 : i1
    %71 = kernel.apply or %65, %70 : i1
    %72 = kernel.apply select %71, %56, %58 : f32
    %73 = kernel.apply select %71, %57, %59 : i32
    %74 = kernel.apply gt %72, %36 : i1
    %75 = kernel.apply eq %72, %36 : i1
    %76 = kernel.apply ne %72, %72 : i1
    %77 = kernel.apply eq %36, %36 : i1
    %78 = kernel.apply and %76, %77 : i1
    %79 = kernel.apply or %74, %78 : i1
    %80 = kernel.apply ne %36, %36 : i1
    %81 = kernel.apply and %76, %80 : i1
    %82 = kernel.apply or %75, %81 : i1
    %83 = kernel.apply lt %73, %37 : i1
    %84 = kernel.apply and %82, %83 : i1
    %85 = kernel.apply or %79, %84 : i1
    %86 = kernel.apply select %85, %73, %37 : i32
    %87 = kernel.apply convert %86 : i64
    kernel.store %87, %1, %2
  }
  func.func @tally(%0: memref<5xi32>, %1: memref<12xi32>, %2: memref<10xf32>, %3: f32) -> (memref<12xf32>, memref<i64>, memref<5xi32>) attributes {gaia.updates = array<i64: 0>} {
    %4 = memref.alloc() : memref<12xf32>
    %5 = memref.alloc() : memref<i64>
    domain.launch @constant_mod_scatter %1, %0
    domain.launch @gather_splat_mul_scan %1, %2, %3, %4
    domain.launch @argmax %2, %5
    func.return %4, %5, %0 : memref<12xf32>, memref<i64>, memref<5xi32>
  }
}
