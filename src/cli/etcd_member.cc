#include "cli/etcd_member.h"

#include <fmt/core.h>
#include <httplib.h>
#include <openssl/err.h>

#include <cstring>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "net/address.h"

namespace libatoll::cli {
namespace {

constexpr std::size_t kLongestComplaint = 200;

net::Address address_in(const std::string& url) {
  // That would be a password, so the URL is not quoted.
  if (url.find('@') != std::string::npos)
    throw std::invalid_argument("--etcd takes no user or password; use --etcd-cert and --etcd-key");
  if (!url.starts_with("https://") && !url.starts_with("http://")) {
    throw std::invalid_argument(
        fmt::format("--etcd has '{}'; write https://HOST:PORT, with commas between members", url));
  }
  std::string place = url.substr(url.find("//") + 2);
  if (place.ends_with('/')) place.pop_back();
  if (place.ends_with(']') || place.find(':') == std::string::npos) place += ":2379";
  net::Address address = net::Address::parse(place, "a member in --etcd");
  if (address.is_wildcard() || address.port == 0)
    throw std::invalid_argument(fmt::format("--etcd has '{}', which needs a host and a port", url));
  return address;
}

std::string openssl_reason(unsigned long code) {
  if (ERR_SYSTEM_ERROR(code)) return std::generic_category().message(ERR_GET_REASON(code));
  const char* reason = ERR_reason_error_string(code);
  return reason != nullptr ? reason : "no reason given";
}

std::unique_ptr<httplib::SSLClient> tls_client(const net::Address& address,
                                               const EtcdOptions& options) {
  auto client = std::make_unique<httplib::SSLClient>(address.host, address.port);
  SSL_CTX* context = client->ssl_context();
  const auto load = [&](const char* option, const std::string& path, auto loader) {
    ERR_clear_error();
    if (path.empty() || loader(context, path.c_str()) == 1) return;
    throw std::invalid_argument(
        fmt::format("cannot use {} {}: {}. It must be a PEM file with no passphrase", option, path,
                    openssl_reason(ERR_get_error())));
  };
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  // OpenSSL would prompt for one.
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return -1; });
  load("--etcd-ca", options.ca, SSL_CTX_load_verify_file);
  load("--etcd-cert", options.certificate, SSL_CTX_use_certificate_chain_file);
  load("--etcd-key", options.key, [](SSL_CTX* into, const char* path) {
    return SSL_CTX_use_PrivateKey_file(into, path, SSL_FILETYPE_PEM) == 1
               ? SSL_CTX_check_private_key(into)
               : 0;
  });
  // Otherwise the library also trusts the system's authorities.
  if (!options.ca.empty()) client->set_ca_cert_path(options.ca);
  client->enable_server_certificate_verification(true);

  // The library's own check would take a common name, which is no list of hosts.
  X509_VERIFY_PARAM* checks = SSL_CTX_get0_param(context);
  X509_VERIFY_PARAM_set_hostflags(checks, X509_CHECK_FLAG_NEVER_CHECK_SUBJECT);
  if (X509_VERIFY_PARAM_set1_ip_asc(checks, address.host.c_str()) != 1)
    X509_VERIFY_PARAM_set1_host(checks, address.host.c_str(), 0);
  return client;
}

// Gives etcd's own words if there are any. A stream's error is one level down.
std::string complaint_in(const std::string& body) {
  nlohmann::json found = nlohmann::json::parse(body, nullptr, false);
  if (found.contains("error") && found["error"].is_object()) found = nlohmann::json(found["error"]);
  const bool has_words = found.contains("message") && found["message"].is_string();
  std::string words = has_words ? found["message"].get<std::string>() : body;
  words.erase(words.find_last_not_of("\r\n") + 1);
  return log::printable(words.substr(0, kLongestComplaint));
}

}  // namespace

EtcdMember::EtcdMember(const std::string& url, const EtcdOptions& options,
                       std::chrono::milliseconds timeout)
    : url_(url) {
  const net::Address address = address_in(url);
  if (uses_tls()) {
    client_ = tls_client(address, options);
  } else if (address.is_loopback()) {
    client_ = std::make_unique<httplib::ClientImpl>(address.host, address.port);
  } else {
    throw std::invalid_argument(fmt::format(
        "--etcd has {}, which would send the run's key over a network in the clear. Use https://; "
        "http:// is only for loopback",
        url));
  }
  client_->set_keep_alive(true);
  client_->set_tcp_nodelay(true);
  client_->set_connection_timeout(timeout);
  client_->set_read_timeout(timeout);
  client_->set_write_timeout(timeout);
}

EtcdMember::~EtcdMember() = default;

EtcdMember::Reply EtcdMember::post(const std::string& path, const std::string& body) {
  ERR_clear_error();
  // With this header, a member that knows of no leader says so at once.
  const httplib::Result result =
      client_->Post(path, {{"Grpc-Metadata-Hasleader", "true"}}, body, "application/json");
  if (result) {
    const bool stream_failed = result->body.starts_with("{\"error\"");
    if (result->status == 200 && !stream_failed) return {.body = result->body};
    return {
        .problem = fmt::format("{} (HTTP status {})", complaint_in(result->body), result->status),
        .lasting = result->status >= 300 && result->status <= 405};
  }

  if (result.error() == httplib::Error::SSLServerVerification) {
    const long verdict = static_cast<httplib::SSLClient&>(*client_).get_openssl_verify_result();
    return {.problem = fmt::format(
                "its certificate is not trusted: {}. It must name this host, and be signed by the "
                "authority in --etcd-ca",
                X509_verify_cert_error_string(verdict != X509_V_OK ? verdict
                                                                   : X509_V_ERR_HOSTNAME_MISMATCH)),
            .lasting = true};
  }
  if (const unsigned long code = ERR_get_error(); ERR_GET_LIB(code) == ERR_LIB_SSL) {
    const bool alert = ERR_GET_REASON(code) >= SSL_AD_REASON_OFFSET;
    return {.problem = fmt::format("TLS failed: {}{}", openssl_reason(code),
                                   alert ? ". Check --etcd-cert and --etcd-key" : ""),
            .lasting = alert};
  }
  if (result.error() == httplib::Error::Connection) return {.problem = "cannot connect"};
  return {.problem = uses_tls() ? "no answer; if it is up, check --etcd-cert and --etcd-key"
                                : "no answer; if it is up, check that it does not need https://"};
}

}  // namespace libatoll::cli
