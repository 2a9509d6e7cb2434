// What the losses are written with. A back end first defines its Lanes, Team,
// loads, stores and Reader, and includes pack.h and cursor.h. A file may use
// those above it.

// clang-format off
#include "arithmetic.h"
#include "scaling.h"
#include "pass.h"
#include "reducers.h"
#include "softmax.h"
#include "softmax_vjp.h"
#include "softmax_pair.h"
#include "label.h"
#include "top_k.h"
#include "split_row.h"
#include "row.h"
// clang-format on
