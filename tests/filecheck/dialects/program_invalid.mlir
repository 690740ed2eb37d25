// RUN: gaia-opt %s --split-input-file --verify-diagnostics | filecheck %s

func.func @main(%x: tensor<4xf32>) {
  // CHECK: program_invalid.mlir:5: tensorop.unary: %late is used before its definition
  %early = "tensorop.unary"(%late) <{operator = "exp"}> : (tensor<4xf32>) -> tensor<4xf32>
  %late = tensorop.unary exp %x
  func.return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // CHECK: program_invalid.mlir:14: domain.call: there is no kernel @absent
  %y = domain.call @absent %x : tensor<4xf32>
  func.return
}

// -----

domain.func @k grid = [1] group = [1] outputs = 1 (%in: memref<8xf32>, %out: memref<4xf32>) {}
func.func @main(%x: tensor<4xf32>) {
  // CHECK: domain.call: parameter 0 of @k is memref<8xf32>, not tensor<4xf32>
  %y = domain.call @k %x : tensor<4xf32>
  func.return
}

// -----

kernel.func @k grid = [1] group = [1] outputs = 1 (%scale: f32, %out: memref<4xf32>) {}
func.func @main(%x: memref<4xf32>) {
  // CHECK: domain.launch: @k has 2 parameters, not 1
  domain.launch @k %x
  func.return
}

// -----

// CHECK: func.func: argument 0 is tensor<4xf32>, and cannot be updated with tensor<2xf32>
func.func @main(%x: tensor<4xf32>, %y: tensor<2xf32>) -> tensor<2xf32> attributes {gaia.updates = array<i64: 0>} {
  func.return %y : tensor<2xf32>
}

// -----

func.func @main(%x: tensor<4xf32>, %y: tensor<2xf32>, %flag: i1) {
  // CHECK: scf.if: a region must yield (tensor<4xf32>), not (tensor<2xf32>)
  %z = scf.if %flag -> (tensor<4xf32>) {
    scf.yield %x : tensor<4xf32>
  } else {
    scf.yield %y : tensor<2xf32>
  }
  func.return
}

// -----

func.func @main(%x: tensor<4xf32>, %flag: i1) {
  // CHECK: scf.while: the first region must end with scf.condition
  %z = scf.while (%a = %x) : (tensor<4xf32>) -> tensor<4xf32> {
    scf.yield %a : tensor<4xf32>
  } do {
  ^body(%b: tensor<4xf32>):
    scf.yield %b : tensor<4xf32>
  }
  func.return
}
