#include "engines/gloo/connection.h"

#include <gloo/transport/pair.h>
#include <gloo/transport/tcp/device.h>

#include "atoll/error.h"
#include "engines/thread.h"

namespace libatoll::engines::gloo {

GlooDevice::GlooDevice(const std::string& host) {
  const SignalsBlocked for_its_thread;
  device_ = ::gloo::transport::tcp::CreateDevice(host.c_str());
}

std::shared_ptr<Connection> GlooDevice::listen(net::Duration patience) {
  return std::make_shared<GlooConnection>(*device_, patience);
}

GlooConnection::GlooConnection(::gloo::transport::Device& device, net::Duration patience)
    : context_(device.createContext(0, 2)) {
  context_->setTimeout(std::chrono::ceil<std::chrono::milliseconds>(patience));
  const std::vector<char> bytes = context_->createPair(kOther)->address().bytes();
  address_.assign(bytes.begin(), bytes.end());
}

void GlooConnection::connect() {
  if (connected_) return;
  if (!interrupted_) pair()->connect({other_.begin(), other_.end()});
  if (interrupted_) throw Error("the connection was given up");
  connected_ = true;
}

void GlooConnection::interrupt() {
  if (connected_) return;
  interrupted_ = true;
  pair()->close();
}

}  // namespace libatoll::engines::gloo
