#include "net/real/tls.h"

#include <fmt/format.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <utility>

#include "atoll/error.h"
#include "net/real/tcp_socket.h"

namespace libatoll::net {
namespace {

template <class T, void (*Free)(T*)>
using Owned = std::unique_ptr<T, std::integral_constant<void (*)(T*), Free>>;
using Key = Owned<EVP_PKEY, EVP_PKEY_free>;
using Certificate = Owned<X509, X509_free>;
using Memory = Owned<BIO, BIO_free_all>;

// A header, a type and a tag. An inner record that is this much shorter fits in one outer record.
constexpr long kRecordOverhead = 5 + 1 + 16;

constexpr std::size_t kBatchBytes = 132 << 10;  // A whole frame.

void take_side(SSL* ssl, Side side) {
  (side == Side::client ? SSL_set_connect_state : SSL_set_accept_state)(ssl);
}

std::string openssl_error() {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "unknown error";
}

void require(bool worked, std::string_view what) {
  if (!worked) throw Error(fmt::format("cannot {}: {}", what, openssl_error()));
}

std::string fingerprint_of(const X509* certificate) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  if (certificate == nullptr ||
      X509_digest(certificate, EVP_sha256(), digest.data(), nullptr) != 1) {
    throw StreamClosed("it showed no usable certificate");
  }
  return to_hex(digest);
}

}  // namespace

std::string to_hex(std::span<const unsigned char> bytes) {
  return fmt::format("{:02x}", fmt::join(bytes, ""));
}

Identity make_tls_identity() {
  const Key key(EVP_PKEY_Q_keygen(nullptr, nullptr, "ED25519"));
  const Certificate certificate(X509_new());
  const Memory pem(BIO_new(BIO_s_mem()));
  require(key && certificate && pem, "make a key");

  X509* made = certificate.get();
  X509_NAME* name = X509_get_subject_name(made);
  const auto* common_name = reinterpret_cast<const unsigned char*>("atoll");
  require(X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, common_name, -1, -1, 0) == 1 &&
              X509_set_issuer_name(made, name) == 1 &&
              ASN1_INTEGER_set(X509_get_serialNumber(made), 1) == 1 &&
              X509_gmtime_adj(X509_getm_notBefore(made), 0) != nullptr &&
              ASN1_TIME_set_string(X509_getm_notAfter(made), "99991231235959Z") == 1 &&
              X509_set_pubkey(made, key.get()) == 1 && X509_sign(made, key.get(), nullptr) > 0 &&
              PEM_write_bio_PrivateKey(pem.get(), key.get(), nullptr, nullptr, 0, nullptr,
                                       nullptr) == 1 &&
              PEM_write_bio_X509(pem.get(), made) == 1,
          "make a certificate");

  char* text = nullptr;
  const long length = BIO_get_mem_data(pem.get(), &text);
  return {.key = std::string(text, length), .fingerprint = fingerprint_of(made)};
}

TlsContext::TlsContext(const Identity& identity)
    : context_(SSL_CTX_new(TLS_method()), SSL_CTX_free) {
  const Memory pem(BIO_new_mem_buf(identity.key.data(), static_cast<int>(identity.key.size())));
  const Key key(PEM_read_bio_PrivateKey(pem.get(), nullptr, nullptr, nullptr));
  const Certificate certificate(PEM_read_bio_X509(pem.get(), nullptr, nullptr, nullptr));
  require(context_ && key && certificate, "read the TLS key");

  require(
      SSL_CTX_set_min_proto_version(get(), TLS1_3_VERSION) == 1 &&
          SSL_CTX_set_ciphersuites(get(), "TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256") ==
              1 &&
          SSL_CTX_use_certificate(get(), certificate.get()) == 1 &&
          SSL_CTX_use_PrivateKey(get(), key.get()) == 1 && SSL_CTX_set_num_tickets(get(), 0) == 1,
      "set up TLS");
  SSL_CTX_set_verify(get(), SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  SSL_CTX_set_cert_verify_callback(get(), [](X509_STORE_CTX*, void*) { return 1; }, nullptr);
  SSL_CTX_set_max_cert_list(get(), 8 << 10);
  // Frames state their length, so a stream that is cut short cannot pass for a whole one.
  SSL_CTX_set_options(get(), SSL_OP_IGNORE_UNEXPECTED_EOF);
  SSL_CTX_set_mode(get(), SSL_MODE_ENABLE_PARTIAL_WRITE);
  SSL_CTX_set_read_ahead(get(), 1);
  SSL_CTX_set_default_read_buffer_len(get(), 64 << 10);
}

TlsStream::TlsStream(const TlsContext& context, std::unique_ptr<Socket> socket, Side side)
    : socket_(std::move(socket)), ssl_(SSL_new(context.get()), SSL_free) {
  if (!ssl_ || SSL_set_fd(ssl_.get(), socket_->fd()) != 1) throw StreamClosed(openssl_error());
  choose_congestion_control(socket_->fd());
  take_side(ssl_.get(), side);
}

void TlsStream::nest(Side side) {
  decltype(ssl_) inner(SSL_new(SSL_get_SSL_CTX(ssl_.get())), SSL_free);
  Memory outer(BIO_new(BIO_f_ssl()));
  if (!inner || !outer) throw StreamClosed(openssl_error());
  BIO_set_ssl(outer.get(), ssl_.release(), BIO_CLOSE);
  BIO* const both_ways = outer.release();
  SSL_set_bio(inner.get(), both_ways, both_ways);
  SSL_set_max_send_fragment(inner.get(), SSL3_RT_MAX_PLAIN_LENGTH - kRecordOverhead);
  take_side(inner.get(), side);
  ssl_ = std::move(inner);
  nested_ = true;
}

bool TlsStream::handshake() {
  const int result = SSL_do_handshake(ssl_.get());
  if (result != 1) {
    await_or_throw(result);
    return false;
  }
  fingerprint_ = fingerprint_of(SSL_get0_peer_certificate(ssl_.get()));
  return true;
}

std::size_t TlsStream::read(std::span<std::byte> into) {
  std::size_t moved = 0;
  const int result = SSL_read_ex(ssl_.get(), into.data(), into.size(), &moved);
  if (result != 1) await_or_throw(result);
  return moved;
}

std::size_t TlsStream::write(std::span<const std::byte> from) {
  if (!nested_ && !batching_ && from.size() > SSL3_RT_MAX_PLAIN_LENGTH) start_batching();
  if (batching_) return write_batch(from.first(std::min(from.size(), kBatchBytes)));
  std::size_t moved = 0;
  const int result = SSL_write_ex(ssl_.get(), from.data(), from.size(), &moved);
  if (result != 1) await_or_throw(result);
  return moved;
}

// OpenSSL writes each record of 16 KiB by itself, and the kernel's work goes mostly by the packet.
void TlsStream::start_batching() {
  Memory buffer(BIO_new(BIO_f_buffer()));
  BIO* const socket = SSL_get_wbio(ssl_.get());
  if (!buffer || BIO_set_write_buffer_size(buffer.get(), kBatchBytes + 4096) != 1)
    throw StreamClosed(openssl_error());
  BIO_up_ref(socket);
  SSL_set0_wbio(ssl_.get(), BIO_push(buffer.release(), socket));
  batching_ = true;
}

// No byte counts as written until the socket has the whole batch, so the caller comes back for it.
std::size_t TlsStream::write_batch(std::span<const std::byte> from) {
  for (const bool is_new = batched_ == 0; is_new && batched_ < from.size();) {
    std::size_t moved = 0;
    if (SSL_write_ex(ssl_.get(), from.data() + batched_, from.size() - batched_, &moved) != 1)
      throw StreamClosed("TLS failed: " + openssl_error());
    batched_ += moved;
  }
  BIO* const buffer = SSL_get_wbio(ssl_.get());
  if (BIO_flush(buffer) == 1) return std::exchange(batched_, 0);
  ERR_clear_error();
  if (!BIO_should_retry(buffer)) throw StreamClosed("its connection closed");
  socket_->await_writable();
  return 0;
}

void TlsStream::end_writing() { ::shutdown(socket_->fd(), SHUT_WR); }

Traffic TlsStream::traffic() const { return traffic_of(socket_->fd()); }

// Every path leaves the thread's error queue empty, as SSL_get_error needs it for the next call.
void TlsStream::await_or_throw(int result) {
  switch (SSL_get_error(ssl_.get(), result)) {
    case SSL_ERROR_WANT_READ:
      return socket_->await_readable();
    case SSL_ERROR_WANT_WRITE:
      return socket_->await_writable();
    case SSL_ERROR_SSL:
      throw StreamClosed("TLS failed: " + openssl_error());
    default:
      ERR_clear_error();
      throw StreamClosed("its connection closed");
  }
}

}  // namespace libatoll::net
