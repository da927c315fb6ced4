#pragma once

#include "group/meeting.h"

namespace libatoll::neighbors {

/// Ends a meeting in which all agree, and writes the weighted sum of the partners' values and its
/// own, in rank order. `output` is like `input`, and may be that. `cold` is Parcel::write's.
void mix(Meeting& meeting, std::size_t rank, double own_weight, Parcel& input, Parcel& output,
         bool cold);

}  // namespace libatoll::neighbors
