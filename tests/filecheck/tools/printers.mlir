// RUN: gaia-opt %s -p 'gaia-pipeline{target=sm_90a}' -t cuda | filecheck %s --check-prefix=CUDA
// RUN: gaia-opt %s -p 'gaia-pipeline{target=opencl-gpu}' -t opencl | filecheck %s --check-prefix=OPENCL

func.func @main(%x: tensor<1048576xbf16>) -> tensor<1048576xbf16> {
  %y = tensorop.unary relu %x
  func.return %y : tensor<1048576xbf16>
}

// CUDA:   extern "C" __global__ void __launch_bounds__(128)
// CUDA:   uint4 {{.*}} = *(const uint4 *)
// CUDA:   max_nan(
// CUDA:   *(uint4 *)({{.*}}) = make_uint4(pair_bf16(

// OPENCL: #pragma OPENCL FP_CONTRACT OFF
// OPENCL: __kernel __attribute__((reqd_work_group_size(128, 1, 1)))
// OPENCL: uint4 {{.*}} = *(__global const uint4 *)
