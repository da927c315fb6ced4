#pragma once

// The C library declares a global function named atoll, so no global namespace can have that name.
// An alias that a using-directive brings in can: the lookup of a name before `::` skips functions.
// Code that needs the C function as well spells it std::atoll.
namespace libatoll {
namespace alias {
namespace atoll = ::libatoll;
}
}  // namespace libatoll

using namespace libatoll::alias;
