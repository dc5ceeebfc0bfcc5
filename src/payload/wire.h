// The messages on a stream, which docs/protocol.md describes.
//
// A read has a number, and a read request that only the engine's user understands. The owner turns that request into
// ranges. The reader gets their bytes fragment by fragment, on any of its streams.
#pragma once

#include "net/connection.h"
#include "payload/transfer.h"
#include "ucx/card.h"

namespace kvside::payload {

// A large read has larger fragments, since each costs the kernel a few packets and wake-ups more.
constexpr size_t kFragmentBytes = size_t{512} << 10U, kFragmentBytesMax = 4 * kFragmentBytes;
constexpr size_t kReadRequestBytesMax = size_t{2} << 20U;
constexpr size_t kCardsMax = 64;

struct Header {
  // From a reader, and from an owner.
  enum Kind : uint16_t {
    kAsk = 1,
    kGet = 2,
    kForget = 3,
    kGreeting = 4,
    kJoin = 5,
    kLeave = 6,
    kBytes = 16,
    kPlaces = 17,
    kRefusal = 18,
    kKeys = 19
  };
  enum Flag : uint16_t { kOneSided = 1, kChecksum = 2, kProbe = 4 };

  uint16_t kind = 0, flags = 0;
  uint32_t data_bytes = 0;  // They follow the header.
  uint64_t number = 0;      // Of the read, or of the rail.
  uint64_t position = 0;    // Of the fragment. An ask has the size of the read here, and a join the owner's card.
  uint32_t size = 0, checksum = 0;  // Of the fragment.
};
static_assert(sizeof(Header) == 32);

void append_message(std::string& out, Header header, std::string_view data = "");

// Takes messages from a connection, and never a byte past the one that it is asked for.
class Inbox {
 public:
  // These return null until all has come.
  const Header* header(Connection& connection);
  // Throws if the data has more than `most` bytes.
  const std::string* data(Connection& connection, size_t most);
  // Goes on to the next message.
  void pop();

 private:
  Header header_;
  std::string data_;
  size_t header_bytes_ = 0, data_bytes_ = 0;
};

// The unpacking functions throw KVS_INVALID.
std::string pack_keys(const std::vector<ucx::Key>& keys);
std::vector<ucx::Key> unpack_keys(std::string_view data);
std::string pack_join(const ucx::Join& join);
ucx::Join unpack_join(std::string_view data);

}  // namespace kvside::payload
