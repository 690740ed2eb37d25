// RUN: gaia-opt %examples/tile_matmul.mlir -p expand-neural | filecheck %s

// CHECK: domain.shared
// CHECK: domain.barrier
// CHECK: domain.mma
// CHECK-NEXT: domain.mma_wait
// CHECK-NEXT: domain.barrier
// CHECK-NOT: domain.matmul
