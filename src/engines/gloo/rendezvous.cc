#include "engines/gloo/rendezvous.h"

#include "engines/gloo/route.h"

namespace libatoll::engines::gloo {

void Rendezvous::add(const coordinator::Member& member) {
  const std::lock_guard lock(mutex_);
  peers_.try_emplace(member.id, Peer{member.contact});
}

void Rendezvous::remove(coordinator::PeerId peer) {
  const std::lock_guard lock(mutex_);
  peers_.erase(peer);
}

void Rendezvous::drop(coordinator::PeerId peer) {
  std::map<std::uint64_t, Meeting> closing;  // Takes a while, so not under the lock.
  const std::lock_guard lock(mutex_);
  if (const auto found = peers_.find(peer); found != peers_.end())
    closing.swap(found->second.meetings);
}

std::shared_ptr<Connection> Rendezvous::listen_for(const coordinator::Contact& contact) {
  std::string host = contact.host == own_host_id_ ? "127.0.0.1" : host_;
  if (host.empty()) host = address_towards(contact);
  std::unique_ptr<Device>& device = devices_[host];
  if (!device) device = module_.open_device(host);
  return device->listen(patience_);
}

std::shared_ptr<Connection> Rendezvous::meet(coordinator::PeerId peer, std::uint64_t number) {
  const std::lock_guard lock(mutex_);
  const auto found = peers_.find(peer);
  if (found == peers_.end()) return nullptr;
  auto& [contact, meetings, addresses] = found->second;
  meetings.erase(meetings.begin(), meetings.lower_bound(number));
  addresses.erase(addresses.begin(), addresses.lower_bound(number));
  Meeting& meeting = meetings[number];
  if (meeting.told && meeting.heard) return meeting.connection;

  const std::shared_ptr<Link> link = side_.link(peer);
  if (!link) return nullptr;
  if (!meeting.connection) meeting.connection = listen_for(contact);
  const std::string own = meeting.connection->address();
  if (!meeting.told && link->reserve(own.size()) != nullptr) {
    link->send({static_cast<std::uint32_t>(own.size()), net::Kind::message, number},
               reinterpret_cast<const std::byte*>(own.data()));
    meeting.told = true;
  }
  const std::byte* payload = nullptr;
  while (const net::Header* header = link->peek(&payload)) {
    addresses[header->epoch].assign(reinterpret_cast<const char*>(payload), header->bytes);
    link->release();
  }
  if (!meeting.told || !addresses.contains(number)) return nullptr;

  meeting.heard = true;
  meeting.connection->aim(addresses[number]);
  return number == 0 ? std::move(meeting.connection) : meeting.connection;
}

}  // namespace libatoll::engines::gloo
