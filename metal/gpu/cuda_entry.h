// The body of the CUDA kernel. Every argument arrives as `const uint8_t*`.
__shared__ float scratch[losses::kScratchFloats];
extern __shared__ losses::Block<losses::Input> cache[];
#define TYPED(number, name, Element, extent) (losses::Element*)name,
const losses::Buffers buffers{FOR_EACH_BUFFER(TYPED) cache};
const losses::Params scalars = *(const losses::Params*)params;
losses::run(&scalars, buffers, scratch, blockIdx.x, blockIdx.y, threadIdx.x);
