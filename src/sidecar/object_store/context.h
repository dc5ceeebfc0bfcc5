// What the parts of the object store's tier share.
#pragma once

#include "sidecar/object_store/bucket.h"
#include "sidecar/object_store/catalog.h"
#include "sidecar/object_store/keyring.h"
#include "sidecar/removal/flush_orders.h"

namespace kvside::object_store {

// What the operator is told. All are zero or empty without an object store.
struct Counters {
  std::string state, trouble;
  uint64_t objects = 0, bytes_capacity = 0, bytes_used = 0;
  uint64_t backlog = 0;  // Objects that are not written yet.
  uint64_t requests = 0, errors = 0;
  uint64_t bytes_read = 0, bytes_written = 0;
  uint64_t writes_dropped = 0;  // In objects.
  uint64_t damaged = 0;         // Files and objects.
};

struct Context {
  Reactor& reactor;
  Store& store;
  FlushOrders& orders;
  std::shared_ptr<Bucket> bucket;
  Keyring keyring;
  Catalog catalog;
  Counters counters;
};

}  // namespace kvside::object_store
