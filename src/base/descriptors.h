#pragma once

#include <sys/resource.h>

#include <algorithm>
#include <cstddef>

namespace libatoll {

/// Raises the usual soft limit of 1024 open descriptors, as far as the hard limit lets it.
inline void allow_descriptors(std::size_t count) {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::max(limit.rlim_cur, std::min<rlim_t>(limit.rlim_max, count));
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace libatoll
