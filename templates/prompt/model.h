// All that a step of the prompt program may call.
#pragma once

#include "lanes.h"
#include "prompt/flash.h"
#include "prompt/product.h"
#include "prompt/ranks.h"
#include "prompt/scores.h"
#include "prompt/steps.h"
#include "state.h"
#include "task.h"
