#pragma once

#include "atoll/data_parallel.h"
#include "atoll/diloco.h"
#include "atoll/error.h"
#include "atoll/gossip.h"
#include "atoll/group.h"
#include "atoll/island.h"
#include "atoll/robust.h"
#include "atoll/tensor.h"
#include "atoll/topology.h"
#include "atoll/window.h"
