// The body of the CUDA kernel. csrc/backend/cuda/launcher.cpp explains its
// arguments.
__shared__ float scratch[losses::kScratchFloats];
const Strides bits[] = {head_strides, tail_strides};
static_assert(sizeof(losses::Params) <= sizeof bits && sizeof *bits == 80);
losses::Params params;
memcpy(&params, bits, sizeof params);
#define TYPED(number, name, Element, extent) (losses::Element*)name,
losses::Buffers buffers{FOR_EACH_BUFFER(TYPED)};
#define TAKE_IF_NEW(name) \
  buffers.name =          \
      name == head ? (decltype(buffers.name))new_##name : buffers.name;
TAKE_IF_NEW(result)
TAKE_IF_NEW(inputs_grad)
TAKE_IF_NEW(targets_grad)
TAKE_IF_NEW(partials)
losses::run(&params, buffers, scratch, blockIdx.x, blockIdx.y, threadIdx.x);
