#include "engines/gloo/connection.h"

#include <gloo/transport/pair.h>
#include <gloo/transport/tcp/device.h>

#include <future>

#include "atoll/error.h"
#include "base/thread.h"

namespace libatoll::engines::gloo {

// Gloo's thread takes after the one that starts it. It spins while another holds a pair's lock, so
// it must not preempt that one when it wakes: with few cores, that makes links three times slower.
GlooDevice::GlooDevice(const std::string& host) {
  std::packaged_task make([&host] {
    const sched_param none{};
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &none);
    return ::gloo::transport::tcp::CreateDevice(host.c_str());
  });
  start_thread("atoll-gloo", std::ref(make)).join();
  device_ = make.get_future().get();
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

// Versions of Gloo from 2023 on keep a pointer to a pair that they have yet to connect.
GlooConnection::~GlooConnection() {
  if (!called_ || connected_) return;
  static std::mutex mutex;
  // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new)
  static auto& kept = *new std::vector<std::shared_ptr<::gloo::transport::Context>>;
  const std::lock_guard lock(mutex);
  kept.push_back(std::move(context_));
}

void GlooConnection::connect() {
  if (connected_) return;
  called_ = true;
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
