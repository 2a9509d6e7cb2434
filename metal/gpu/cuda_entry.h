// The body of the CUDA kernel. Every argument arrives as `const uint8_t*`.
__shared__ float scratch[losses::kScratchFloats];
extern __shared__ losses::Block<losses::LOSS_INPUT> kept[];
const losses::Buffers buffers{
    (losses::LOSS_INPUT*)inputs,
    (losses::LOSS_TARGET*)targets,
    (float*)weights,
    (float*)cotangent,
    (float*)loss,
    (losses::LOSS_INPUT*)inputs_grad,
    (losses::LOSS_TARGET*)targets_grad,
    (float*)partials,
    kept};
const losses::Params scalars = *(const losses::Params*)params;
losses::run(&scalars, buffers, scratch, blockIdx.x, blockIdx.y, threadIdx.x);
