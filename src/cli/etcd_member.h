#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "cli/options.h"

namespace httplib {
class ClientImpl;
}

namespace libatoll::cli {

/// An HTTP connection to one member of an etcd cluster, for one thread at a time.
class EtcdMember {
 public:
  struct Reply {
    std::string body;
    std::string problem;   ///< Empty if the member answered with success.
    bool lasting = false;  ///< The problem lies in the settings, so asking again will not help.
  };

  /// Connects to nothing yet. Throws std::invalid_argument if the URL or a TLS file is not usable.
  EtcdMember(const std::string& url, const EtcdOptions& options, std::chrono::milliseconds timeout);
  ~EtcdMember();

  const std::string& url() const { return url_; }
  bool uses_tls() const { return url_.starts_with("https:"); }
  Reply post(const std::string& path, const std::string& body);

 private:
  std::string url_;
  std::unique_ptr<httplib::ClientImpl> client_;
};

}  // namespace libatoll::cli
