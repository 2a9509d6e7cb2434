// The body of the CUDA kernel. MLX declares a buffer const unless it allocates
// it for this launch, so the casts also remove that.
__shared__ float scratch[losses::kScratchFloats];
const losses::Buffers buffers{
    (losses::INPUT*)inputs,
    (losses::TARGET*)targets,
    (float*)cotangent,
    (float*)loss,
    (losses::INPUT*)inputs_grad,
    (losses::TARGET*)targets_grad,
    (float*)partials};
const losses::Params scalars = *(const losses::Params*)params;
losses::run(scalars, buffers, scratch, blockIdx.x, blockIdx.y, threadIdx.x);
