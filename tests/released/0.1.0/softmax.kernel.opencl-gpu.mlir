builtin.module attributes {gaia.target = "opencl-gpu"} {
  kernel.func @max_reshape_sub_exp grid = [3] group = [32] outputs = 1 shared = 256 (%0: memref<6x40xf32>, %1: memref<6x40xf32>) {
    %2 = kernel.id thread : i32
    %3 = kernel.id group : i32
    %4 = kernel.apply convert %2 : ui32
    %5 = kernel.literal 16 : ui32
    %6 = kernel.apply quotient %4, %5 : ui32
    %7 = kernel.apply convert %6 : i32
    %8 = kernel.literal 40 : i32
    %9 = kernel.apply times %7, %8 : i32
    %10 = kernel.apply remainder %4, %5 : ui32
    %11 = kernel.apply convert %10 : i32
    %12 = kernel.literal 4 : i32
    %13 = kernel.apply times %11, %12 : i32
    %14 = kernel.literal 80 : i32
    %15 = kernel.apply times %3, %14 : i32
    %16 = kernel.apply plus %9, %13 : i32
    %17 = kernel.apply plus %16, %15 : i32
    %18 = kernel.literal 9 : i32
    %19 = kernel.apply le %11, %18 : i1
    %20 = kernel.load %0, %17, %19 : vector<4xf32>
    %21 = kernel.literal -inf : f32
    %22 = kernel.apply select %19, %20, %21 : vector<4xf32>
    %23 = kernel.pick %22 lanes = [0, 1] : vector<2xf32>
    %24 = kernel.pick %22 lanes = [2, 3] : vector<2xf32>
    %25 = kernel.apply max %23, %24 : vector<2xf32>
    %26 = kernel.pick %25 lanes = [0] : f32
    %27 = kernel.pick %25 lanes = [1] : f32
    %28 = kernel.apply max %26, %27 : f32
    %29 = kernel.shared offset = 0 : memref<32xf32>
    %30 = kernel.literal 2 : i32
    %31 = kernel.apply times %11, %30 : i32
    %32 = kernel.apply plus %7, %31 : i32
    kernel.store %28, %29, %32
    kernel.barrier
    %33 = kernel.load %29, %7 : f32
    %34 = kernel.load %29, %7 displacement = 2 : f32
    %35 = kernel.load %29, %7 displacement = 4 : f32
    %36 = kernel.load %29, %7 displacement = 6 : f32
    %37 = kernel.load %29, %7 displacement = 8 : f32
    %38 = kernel.load %29, %7 displacement = 10 : f32
    %39 = kernel.load %29, %7 displacement = 12 : f32
    %40 = kernel.load %29, %7 displacement = 14 : f32
    %41 = kernel.load %29, %7 displacement = 16 : f32
    %42 = kernel.load %29, %7 displacement = 18 : f32
    %43 = kernel.load %29, %7 displacement = 20 : f32
    %44 = kernel.load %29, %7 displacement = 22 : f32
    %45 = kernel.load %29, %7 displacement = 24 : f32
    %46 = kernel.load %29, %7 displacement = 26 : f32
    %47 = kernel.load %29, %7 displacement = 28 : f32
    %48 = kernel.load %29, %7 displacement = 30 : f32
    %49 = kernel.apply max %33, %34 : f32
    %50 = kernel.apply max %35, %36 : f32
    %51 = kernel.apply max %49, %50 : f32
    %52 = kernel.apply max %37, %38 : f32
    %53 = kernel.apply max %39, %40 : f32
    %54 = kernel.apply max %52, %53 : f32
    %55 = kernel.apply max %51, %54 : f32
    %56 = kernel.apply max %41, %42 : f32
    %57 = kernel.apply max %43, %44 : f32
    %58 = kernel.apply max %56, %57 : f32
    %59 = kernel.apply max %45, %46 : f32
    %60 = kernel.apply max %47, %48 : f32
    %61 = kernel.apply max %59, %60 : f32
    %62 = kernel.apply max %58, %61 : f32
    %63 = kernel.apply max %55, %62 : f32
    %64 = kernel.apply sub %20, %63 : vector<4xf32>
    %65 = kernel.apply exp %64 : vector<4xf32>
    %66 = kernel.literal -0.0 : f32
    %67 = kernel.apply select %19, %65, %66 : vector<4xf32>
    %68 = kernel.pick %67 lanes = [0, 1] : vector<2xf32>
    %69 = kernel.pick %67 lanes = [2, 3] : vector<2xf32>
    %70 = kernel.apply add %68, %69 : vector<2xf32>
    %71 = kernel.pick %70 lanes = [0] : f32
    %72 = kernel.pick %70 lanes = [1] : f32
    %73 = kernel.apply add %71, %72 : f32
    %74 = kernel.shared offset = 128 : memref<32xf32>
    kernel.store %73, %74, %32
    kernel.barrier
    %75 = kernel.load %74, %7 : f32
    %76 = kernel.load %74, %7 displacement = 2 : f32
    %77 = kernel.load %74, %7 displacement = 4 : f32
    %78 = kernel.load %74, %7 displacement = 6 : f32
    %79 = kernel.load %74, %7 displacement = 8 : f32
    %80 = kernel.load %74, %7 displacement = 10 : f32
    %81 = kernel.load %74, %7 displacement = 12 : f32
    %82 = kernel.load %74, %7 displacement = 14 : f32
    %83 = kernel.load %74, %7 displacement = 16 : f32
    %84 = kernel.load %74, %7 displacement = 18 : f32
    %85 = kernel.load %74, %7 displacement = 20 : f32
    %86 = kernel.load %74, %7 displacement = 22 : f32
    %87 = kernel.load %74, %7 displacement = 24 : f32
    %88 = kernel.load %74, %7 displacement = 26 : f32
    %89 = kernel.load %74, %7 displacement = 28 : f32
    %90 = kernel.load %74, %7 displacement = 30 : f32
    %91 = kernel.apply add %75, %76 : f32
    %92 = kernel.apply add %77, %78 : f32
    %93 = kernel.apply add %91, %92 : f32
    %94 = kernel.apply add %79, %80 : f32
    %95 = kernel.apply add %81, %82 : f32
    %96 = kernel.apply add %94, %95 : f32
    %97 = kernel.apply add %93, %96 : f32
    %98 = kernel.apply add %83, %84 : f32
    %99 = kernel.apply add %85, %86 : f32
    %100 = kernel.apply add %98, %99 : f32
    %101 = kernel.apply add %87, %88 : f32
    %102 = kernel.apply add %89, %90 : f32
    %103 = kernel.apply add %101, %102 : f32
    %104 = kernel.apply add %100, %103 : f32
    %105 = kernel.apply add %97, %104 : f32
    %106 = kernel.apply div %65, %105 : vector<4xf32>
    kernel.store %106, %1, %17, %19
  }
  func.func @softmax(%0: memref<6x40xf32>) -> memref<6x40xf32> {
    %1 = memref.alloc() : memref<6x40xf32>
    domain.launch @max_reshape_sub_exp %0, %1
    func.return %1 : memref<6x40xf32>
  }
}
