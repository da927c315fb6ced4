#pragma once

#include <memory>
#include <string>

#include "net/env.h"
#include "net/real/loop.h"

struct ssl_ctx_st;
struct ssl_st;

namespace libatoll::net {

/// A new Ed25519 key with a self-signed certificate. The fingerprint is the certificate's SHA-256.
Identity make_tls_identity();

std::string to_hex(std::span<const unsigned char> bytes);

/// TLS 1.3 settings for one identity. Both ends must show a certificate and prove its key. No
/// authority signs them: the caller compares fingerprints.
class TlsContext {
 public:
  /// Throws Error if the identity cannot be read.
  explicit TlsContext(const Identity& identity);
  ssl_ctx_st* get() const { return context_.get(); }

 private:
  std::shared_ptr<ssl_ctx_st> context_;
};

class TlsStream final : public Stream {
 public:
  TlsStream(const TlsContext& context, std::unique_ptr<Socket> socket, Side side);

  void nest(Side side) override;
  /// It also comes first on a new stream.
  bool handshake() override;

  void watch(Task ready) override { socket_->watch(std::move(ready)); }
  std::size_t read(std::span<std::byte> into) override;
  std::size_t write(std::span<const std::byte> from) override;
  void end_writing() override;
  const std::string& fingerprint() const override { return fingerprint_; }
  Traffic traffic() const override;

 private:
  void start_batching();
  std::size_t write_batch(std::span<const std::byte> from);
  void await_or_throw(int result);

  std::unique_ptr<Socket> socket_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
  std::string fingerprint_;
  bool nested_ = false;
  bool batching_ = false;
  std::size_t batched_ = 0;  // Of the caller's bytes, which wait in the buffer.
};

}  // namespace libatoll::net
