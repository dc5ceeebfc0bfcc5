// The verbs of docs/sharing.md. Each takes one namespace, and is answered at once.
#pragma once

#include "sidecar/store/store.h"

namespace kvside {

Reply set_quota(Store& store, const Request& request);
Reply set_ttl(Store& store, const Request& request);
Reply set_priority(Store& store, const Request& request);
Reply pin_keys(Store& store, const Request& request);
Reply unpin_keys(Store& store, const Request& request);

}  // namespace kvside
