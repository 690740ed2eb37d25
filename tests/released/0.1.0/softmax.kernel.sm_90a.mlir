builtin.module attributes {gaia.target = "sm_90a"} {
  kernel.func @max_reshape_sub_exp overlaps = true grid = [3] group = [32] outputs = 1 (%0: memref<6x40xf32>, %1: memref<6x40xf32>) {
    kernel.overlap allow_later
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
    kernel.overlap await_earlier
    %20 = kernel.load %0, %17, %19 : vector<4xf32>
    %21 = kernel.literal -inf : f32
    %22 = kernel.apply select %19, %20, %21 : vector<4xf32>
    %23 = kernel.pick %22 lanes = [0, 1] : vector<2xf32>
    %24 = kernel.pick %22 lanes = [2, 3] : vector<2xf32>
    %25 = kernel.apply max %23, %24 : vector<2xf32>
    %26 = kernel.pick %25 lanes = [0] : f32
    %27 = kernel.pick %25 lanes = [1] : f32
    %28 = kernel.apply max %26, %27 : f32
    %29 = kernel.literal 1 : i32
    %30 = kernel.shuffle xor %28, %29 : f32
    %31 = kernel.apply max %28, %30 : f32
    %32 = kernel.literal 2 : i32
    %33 = kernel.shuffle xor %31, %32 : f32
    %34 = kernel.apply max %31, %33 : f32
    %35 = kernel.shuffle xor %34, %12 : f32
    %36 = kernel.apply max %34, %35 : f32
    %37 = kernel.literal 8 : i32
    %38 = kernel.shuffle xor %36, %37 : f32
    %39 = kernel.apply max %36, %38 : f32
    %40 = kernel.apply sub %20, %39 : vector<4xf32>
    %41 = kernel.apply exp %40 : vector<4xf32>
    %42 = kernel.literal -0.0 : f32
    %43 = kernel.apply select %19, %41, %42 : vector<4xf32>
    %44 = kernel.pick %43 lanes = [0, 1] : vector<2xf32>
    %45 = kernel.pick %43 lanes = [2, 3] : vector<2xf32>
    %46 = kernel.apply add %44, %45 : vector<2xf32>
    %47 = kernel.pick %46 lanes = [0] : f32
    %48 = kernel.pick %46 lanes = [1] : f32
    %49 = kernel.apply add %47, %48 : f32
    %50 = kernel.shuffle xor %49, %29 : f32
    %51 = kernel.apply add %49, %50 : f32
    %52 = kernel.shuffle xor %51, %32 : f32
    %53 = kernel.apply add %51, %52 : f32
    %54 = kernel.shuffle xor %53, %12 : f32
    %55 = kernel.apply add %53, %54 : f32
    %56 = kernel.shuffle xor %55, %37 : f32
    %57 = kernel.apply add %55, %56 : f32
    %58 = kernel.apply div %41, %57 : vector<4xf32>
    kernel.store %58, %1, %17, %19
  }
  func.func @softmax(%0: memref<6x40xf32>) -> memref<6x40xf32> {
    %1 = memref.alloc() : memref<6x40xf32>
    domain.launch @max_reshape_sub_exp %0, %1
    func.return %1 : memref<6x40xf32>
  }
}
