// What the tests of queues share.
#pragma once

#include <nlohmann/json.hpp>

#include "rig/handoff.h"
#include "support/harness.h"

namespace kvside::test {

using rig::Delivery, rig::Parcel, rig::Queue;

// The first row of the report that has this value in this column, or null.
inline nlohmann::json row_of(const Client& client, const char* topic, const char* column, const std::string& value) {
  const nlohmann::json rows = nlohmann::json::parse(client.report(topic)).at(topic);
  const auto found = std::find_if(rows.begin(), rows.end(), [&](const auto& row) { return row.at(column) == value; });
  return found != rows.end() ? *found : nlohmann::json();
}
inline nlohmann::json row_of(const Queue& queue) { return row_of(queue.client(), "queues", "name", queue.name()); }
inline bool comes_to(const Queue& queue, const char* column, uint64_t count) {
  return eventually([&] { return row_of(queue).at(column) == count; });
}

inline void send_headers(const Queue& queue, const Words& headers) {
  for (const std::string& header : headers) queue.send({.header = header});
}

// Takes and acknowledges so many tickets, and gives their headers.
inline Words drain(const Queue& queue, size_t count) {
  Words headers;
  while (headers.size() < count) {
    const Delivery delivery = queue.take();
    headers.emplace_back(as_view(delivery.header));
    delivery.ack();
  }
  return headers;
}

inline testing::AssertionResult refuses(const std::function<void()>& call, kvs_status status,
                                        const std::string& cause) {
  try {
    call();
  } catch (const Error& error) {
    if (error.status() == status) return contains(error.what(), cause);
    return testing::AssertionFailure() << kvs_status_name(error.status()) << ": " << error.what();
  }
  return testing::AssertionFailure() << "it succeeded";
}

}  // namespace kvside::test
