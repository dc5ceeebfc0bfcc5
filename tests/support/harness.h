// What the tests of real processes share.
#pragma once

#include <gtest/gtest.h>

#include <nlohmann/json_fwd.hpp>

#include "protocol/dialer.h"
#include "protocol/messages.h"
#include "rig/client.h"
#include "rig/sidecar.h"
#include "support/faults.h"

namespace kvside::test {

using rig::check, rig::eventually, rig::numbered, rig::pattern, rig::peer_flags, rig::program, rig::run, rig::views;
using rig::Client, rig::Lease, rig::Outcome, rig::Port, rig::Process, rig::Scratch, rig::Sidecar, rig::Words;
using rig::status_of;

constexpr size_t kKiB = 1024, kMiB = 1024 * kKiB;

testing::AssertionResult contains(const std::string& text, const std::string& part);
// The lease hit exactly these keys, and each has pattern(key, size).
testing::AssertionResult holds_patterns(const Lease& lease, const Words& keys, size_t size);
// Waits until nothing is held, reserved or retiring, and checks that the bytes add up.
testing::AssertionResult settles(const Sidecar& sidecar);
// Stores new objects of this size until twice the capacity has gone through the arena.
void churn(const Sidecar& sidecar, size_t size);
// Flips the last bit of a stored object, as faulty memory or a stray writer would.
void flip_bit(const Client& client, const std::string& key);

// As peer_flags(), but a busy machine never makes a peer count as silent. The last word is the timeout.
Words patient_peer_flags(const std::string& size, const Port& own, const std::vector<const Port*>& peers);
// The same with one stream, on which fragments pass a fault point in their order.
Words orderly_peer_flags(const std::string& size, const Port& own, const std::vector<const Port*>& peers);

Outcome kvctl(const Sidecar& sidecar, const Words& arguments, std::string_view input = "");
// It ended with this status, and wrote one line to standard error, which has `cause` in it.
testing::AssertionResult fails(const Outcome& outcome, int status, const std::string& cause);
// What it printed. Throws unless it succeeded.
nlohmann::json json_of(const Outcome& outcome);
nlohmann::json report(const Sidecar& sidecar, const char* topic);

// The fault points of the sidecars that run command(). What is armed stays so across a restart.
class Faults {
 public:
  [[nodiscard]] Words command() const;
  // The point fires `times` times, after `skips` passes.
  void arm(std::string_view point, Fault fault, int64_t skips = 0, int64_t times = 1);
  void disarm(std::string_view point) { arm(point, Fault::kNone); }
  // For a point that was armed to fire once, and may be about to. Returns false if it has, or certainly will.
  [[nodiscard]] bool defuse(std::string_view point) { return state(point).times.exchange(0) > 0; }
  // How often it has fired since it was armed.
  [[nodiscard]] uint64_t fired(std::string_view point) const { return state(point).fired; }
  [[nodiscard]] bool await(std::string_view point) const;

 private:
  [[nodiscard]] FaultState& state(std::string_view point) const;

  Scratch scratch_;
  FaultTable& table_ = map_faults((scratch_ / "faults").c_str());
};

// A plain REQ socket, for what the library would never send.
class Wire {
 public:
  explicit Wire(const std::string& endpoint);
  explicit Wire(const Sidecar& sidecar) : Wire("ipc://" + sidecar.dir() + "/control.sock") {}

  // The reply's views last until the next call. Throws if none comes.
  Reply ask(std::string_view frame);
  Reply ask(const Request& request) { return ask(encode(request)); }

 private:
  zmq::context_t context_;
  zmq::socket_t socket_{context_, zmq::socket_type::req};
  zmq::message_t reply_;
};

}  // namespace kvside::test
