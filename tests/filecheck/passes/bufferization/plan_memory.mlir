// RUN: gaia-opt %s -p plan-memory | gaia-opt -p plan-memory | filecheck %s

domain.func @step grid = [1] group = [1] outputs = 1 (%in: memref<100xf32>, %out: memref<100xf32>) {}

// Memory is reused once it is dead, and the result is an allocation of its own.
// CHECK-LABEL: @chain
// CHECK:      %d = memref.alloc() : memref<100xf32>
// CHECK-NEXT: %arena = memref.alloc() : memref<1024xi8>
// CHECK:      %a = memref.view %arena[%[[LOW:.*]]][]
// CHECK-NEXT: %b = memref.view %arena
// CHECK-NEXT: %c = memref.view %arena[%[[LOW]]][]
// CHECK:      domain.launch @step %c, %d
// CHECK-NEXT: func.return %d
func.func @chain(%x: tensor<100xf32>) -> tensor<100xf32> {
  %a = domain.call @step %x : tensor<100xf32>
  %b = domain.call @step %a : tensor<100xf32>
  %c = domain.call @step %b : tensor<100xf32>
  %d = domain.call @step %c : tensor<100xf32>
  func.return %d : tensor<100xf32>
}

// An argument is the caller's, so it is copied to be an init. A dead tensor is taken over.
// CHECK-LABEL: @inits
// CHECK:      "memref.copy"(%x, %[[A:.*]]) :
// CHECK-NEXT: domain.launch @step %x, %[[A]]
// CHECK-NEXT: domain.launch @step %x, %[[A]]
// CHECK-NEXT: func.return %[[A]]
func.func @inits(%x: tensor<100xf32>) -> tensor<100xf32> {
  %a = domain.call @step %x, %x initialized = [0] : tensor<100xf32>
  %b = domain.call @step %x, %a initialized = [0] : tensor<100xf32>
  func.return %b : tensor<100xf32>
}

// An update is computed in place only where the call allows it.
// CHECK-LABEL: @updates
// CHECK:      domain.launch @step %x, %x
// CHECK-NEXT: domain.launch @step %y, %b
// CHECK-NEXT: "memref.copy"(%b, %y)
// CHECK-NEXT: func.return %x, %y
func.func @updates(%x: tensor<100xf32>, %y: tensor<100xf32>) -> (tensor<100xf32>, tensor<100xf32>)
    attributes {gaia.updates = array<i64: 0, 1>} {
  %a = domain.call @step %x reuses = [0, 0] : tensor<100xf32>
  %b = domain.call @step %y : tensor<100xf32>
  func.return %a, %b : tensor<100xf32>, tensor<100xf32>
}

// CHECK-LABEL: @swaps
// CHECK:      scf.for {{.*}} iter_args(%now = %first, %[[SPARE:.*]] = %{{.*}})
// CHECK-NEXT:   domain.launch @step %now, %[[SPARE]]
// CHECK-NEXT:   scf.yield %[[SPARE]], %now
func.func @swaps(%x: tensor<100xf32>, %zero: i64, %count: i64, %one: i64) -> tensor<100xf32> {
  %first = domain.call @step %x : tensor<100xf32>
  %last = scf.for %i = %zero to %count step %one iter_args(%now = %first) -> (tensor<100xf32>) : i64 {
    %next = domain.call @step %now : tensor<100xf32>
    scf.yield %next : tensor<100xf32>
  }
  func.return %last : tensor<100xf32>
}

// Both branches fill the result.
// CHECK-LABEL: @branches
// CHECK:      %go = memref.load %flag[]
// CHECK-NEXT: scf.if %go {
// CHECK-NEXT:   domain.launch @step %x, %chosen
// CHECK-NEXT: } else {
// CHECK-NEXT:   "memref.copy"(%x, %chosen)
func.func @branches(%x: tensor<100xf32>, %flag: tensor<i1>) -> tensor<100xf32> {
  %go = tensorop.item %flag
  %chosen = scf.if %go -> (tensor<100xf32>) {
    %a = domain.call @step %x : tensor<100xf32>
    scf.yield %a : tensor<100xf32>
  } else {
    scf.yield %x : tensor<100xf32>
  }
  func.return %chosen : tensor<100xf32>
}

// CHECK-LABEL: @unscheduled
// CHECK-NEXT: tensorop.unary exp %x : tensor<2xf32>
func.func @unscheduled(%x: tensor<2xf32>) -> tensor<2xf32> {
  %y = tensorop.unary exp %x
  func.return %y : tensor<2xf32>
}

// CHECK-LABEL: @table
// CHECK:      memref.get_global @constant
// CHECK-NEXT: "memref.copy"
// CHECK:      "memref.global"{{.*}}gaia.contents = #tensorop.dense<[-inf, -0.0] : tensor<2xf32>>
func.func @table() -> tensor<2xf32> {
  %c = tensorop.constant dense [-inf, -0.0] : tensor<2xf32>
  func.return %c : tensor<2xf32>
}
