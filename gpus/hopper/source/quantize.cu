// `quantize`: floats to packed codes and scale bytes. A thread takes one octet.
#include "activations.cuh"

// Grid: (rows, padding included; as many as cover the octets of a row, padding included).
extern "C" __global__ void f4gemm_quantize(const __grid_constant__ Args args) {
  release_successor();
  await_predecessor();
  const int token = blockIdx.x, octet = blockIdx.y * blockDim.x + threadIdx.x, block = octet / 4;
  const RawOctet raw = token < args.m ? OctetSource(args, token, octet).load() : RawOctet{};
  const Octet q = quantize_octet(raw);
  if (token < args.m && octet < args.k / 8)
    ((u32*)(args.out + token * args.out_stride))[octet] = encode(q, raw);
  if (octet % 4 == 0 && block < args.a_scale_stride)
    args.a_scale[A_SCALES_SHUFFLED ? shuffled_scale_offset(token, block, args.a_scale_stride)
                                   : token * args.a_scale_stride + block] = q.scale;
}
