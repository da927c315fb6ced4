#pragma once

#include "net/env.h"
#include "net/real/loop.h"
#include "net/real/tls.h"

namespace libatoll::net {

/// Env::listen over TCP. A connection gets ten seconds for its handshake. When too many are at it,
/// the oldest is dropped, so that idle ones cannot keep a peer out.
std::unique_ptr<Listener> listen_tls(Loop& loop, TlsContext context, const Address& address,
                                     std::function<void(std::unique_ptr<Stream>)> accept);

/// Env::dial over TCP.
std::unique_ptr<Pending> dial_tls(Loop& loop, TlsContext context,
                                  const std::vector<Address>& addresses, std::string fingerprint,
                                  Duration limit, std::function<void(Dialed)> done);

}  // namespace libatoll::net
