// RUN: gaia-opt %s -p 'gaia-pipeline{target=sm_90a until=domain}' | filecheck %s
// RUN: gaia-opt %s -p 'gaia-pipeline{target=sm_90a until=kernel}' | filecheck %s --check-prefix KERNEL

// A shallow product with a costly epilogue goes to two teams, each the size of the group, beside the loader.

func.func @main(%a: tensor<4096x512xbf16>, %b: tensor<512x4096xbf16>) -> tensor<4096x4096xbf16> {
  %c = tensorop.matmul %a, %b
  %y = tensorop.unary gelu %c
  func.return %y : tensor<4096x4096xbf16>
}

// CHECK:      domain.func @matmul_gelu {{.*}} group = [128]
// CHECK:        domain.when [] relay = true
// CHECK:          domain.pipeline
// CHECK:          domain.store

// KERNEL:     kernel.func @matmul_gelu {{.*}} group = [384
// KERNEL:       kernel.meet
// KERNEL:       scf.for
// KERNEL:         kernel.meet {{.*}} wait = true
// KERNEL:           kernel.group_mma
// KERNEL:         kernel.meet
// KERNEL:         kernel.mma_wait
