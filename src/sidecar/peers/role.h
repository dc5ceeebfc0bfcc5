// Which work a node with peers takes: by its role, and by whether it drains.
#pragma once

#include "sidecar/loop/config.h"

namespace kvside {

struct Role {
  // Each of these throws KVS_DENIED.
  void check_takes_work() const {
    if (is_draining) throw Error(KVS_DENIED, "{} is draining, and takes no new work", address);
  }
  void check_may_send() const {
    if (name == kDecode) throw Error(KVS_DENIED, "{} is a decode node, which no transfer leaves", address);
  }
  void check_may_receive() const {
    check_takes_work();
    if (name == kPrefill) throw Error(KVS_DENIED, "{} is a prefill node, which no transfer enters", address);
  }

  std::string address;  // Where the node listens.
  std::string_view name = kBoth;
  bool is_draining = false;
};

}  // namespace kvside
