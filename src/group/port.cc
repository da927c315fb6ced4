#include "group/port.h"

#include "base/bytes.h"
#include "group/mailbox.h"

namespace libatoll {

namespace {

bool is_mail(const net::Header& header) {
  return header.kind == net::Kind::message || header.kind == net::Kind::state ||
         Mailbox::is_served(header.kind);
}

}  // namespace

net::Frame copy_of(const net::Header& header, const std::byte* payload) {
  net::Frame frame(header.bytes);
  frame.header() = header;
  copy_bytes(frame.payload().data(), {payload, header.bytes});
  return frame;
}

const net::Header* Port::peek(const std::byte** payload) {
  if (!aside_.empty()) {
    *payload = aside_.front().payload().data();
    return &aside_.front().header();
  }
  const net::Header* header = nullptr;
  while ((header = link_->peek(payload)) != nullptr && is_mail(*header)) {
    deliver(0, false);
  }
  return header;
}

const net::Header* Port::front() {
  if (!aside_.empty()) return &aside_.front().header();
  const std::byte* payload = nullptr;
  const net::Header* header = link_->peek(&payload);
  return header != nullptr && !is_mail(*header) ? header : nullptr;
}

void Port::release() { aside_.empty() ? link_->release() : aside_.pop_front(); }

bool Port::holds_collective(coordinator::Epoch view) const {
  return !aside_.empty() && aside_.back().header().kind == net::Kind::collective &&
         aside_.back().header().epoch >= view;
}

bool Port::deliver(coordinator::Epoch view, bool dig) {
  const std::byte* payload = nullptr;
  while (const net::Header* header = link_->peek(&payload)) {
    if (is_mail(*header)) {
      mailbox_.take(peer_, *header, payload);
      link_->release();
      return true;
    }
    if (header->kind != net::Kind::collective || header->epoch >= view) {
      if (!dig) break;
      aside_.push_back(copy_of(*header, payload));
    }
    link_->release();
  }
  return false;
}

}  // namespace libatoll
