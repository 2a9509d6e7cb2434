// Everything above a back end's Lanes, Team, loads and stores.

#include "arithmetic.h"
#include "row.h"

#include "cross_entropy.h"
#include "kl_div.h"
