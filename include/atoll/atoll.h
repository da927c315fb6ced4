#pragma once

// All of Atoll. These hold wherever a declaration does not say otherwise:
//
// Ownership. Arrays are the caller's: a TensorView or a span only points at them, and a call
// borrows them until it returns. Options and callbacks are copied. What a callback refers to must
// outlive the object that was given it.
//
// Threads. Different objects may be used on different threads at once, and so may the const
// functions of one. Callbacks run on the thread that made the call.
//
// Errors. A call that is wrong in itself throws std::invalid_argument. All else that goes wrong is
// an Error of error.h, which names the peer or the coordinator that is at fault. What a callback
// throws is passed on.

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
