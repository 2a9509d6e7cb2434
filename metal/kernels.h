// Everything above a back end's Lanes, Team, loads and stores. Each group needs
// those before it.

#include "arithmetic.h"
#include "scaling.h"
#include "step.h"

#include "tallies.h"

#include "softmax.h"

#include "row.h"

#include "cross_entropy.h"
#include "divergences.h"
#include "kl_terms.h"
#include "token_stats.h"
