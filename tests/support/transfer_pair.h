// Two sidecars that know nothing of each other, for the tests of transfers.
#pragma once

#include "rig/transfer.h"
#include "support/harness.h"

namespace kvside::test {

using rig::Blocks, rig::Cache, rig::Layout, rig::Part, rig::Task;

struct TransferNode {
  [[nodiscard]] const std::string& address() const { return port.address(); }

  Port port;
  Faults faults;
  Sidecar sidecar{patient_peer_flags("8MiB", port, {}), Sidecar::Start::kNow, faults.command()};
  Client client{sidecar.dir()};
};

// The call, or the task that it starts, fails with this status and names `cause`.
inline testing::AssertionResult is_refused(const std::function<Task()>& start, kvs_status status,
                                           const std::string& cause) {
  try {
    start().succeed();
    return testing::AssertionFailure() << "it succeeded";
  } catch (const Error& error) {
    if (error.status() != status) return testing::AssertionFailure() << error.what();
    return contains(error.what(), cause);
  }
}

class TransferPair : public testing::Test {
 protected:
  TransferNode here_, there_;
};

}  // namespace kvside::test
