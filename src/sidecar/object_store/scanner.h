#pragma once

#include <set>

#include "sidecar/object_store/channel.h"
#include "sidecar/object_store/context.h"

namespace kvside::object_store {

// Makes the catalog follow the store: lists the files, and opens those that are new. So a lock needs no request to
// learn that the store lacks an object.
//
// Most listings cover only the latest packs. A full one now and then finds what came late, or from a node with a slow
// clock, and what has been deleted.
class Scanner {
 public:
  explicit Scanner(Context& context);

  // This node misses or writes, so it lists more often.
  void note_demand() { has_demand_ = true; }
  // The next listing is a full one, and begins at once.
  void hurry();
  // Returns when to call again.
  Time tick(Time now);

  // The files of one full listing have all been opened, or tried.
  [[nodiscard]] bool is_loaded() const { return is_loaded_; }
  // A listing runs, is due at once, or has files that are yet to be opened.
  [[nodiscard]] bool is_busy() const;
  // The number of the last full listing that the catalog has taken in.
  [[nodiscard]] uint64_t last_full() const { return last_full_; }
  [[nodiscard]] uint64_t denials() const { return denials_.count(); }
  [[nodiscard]] const Channel& channel() const { return channel_; }

  std::function<void()> on_listed;
  std::function<void(Catalog::File&)> on_damaged;

 private:
  struct Listing {
    bool is_full = false, has_come = false;
    Time began;
    uint64_t began_unix_ms = 0;
    std::string after;  // The catalog has been compared up to this name.
    std::vector<FileName> names;
    size_t added = 0;
  };

  void list(Time now);
  // These two do one slice. The first returns whether more is left.
  bool take_in(Listing& listing);
  void open_some();
  void open(const std::string& name, Catalog::File& file, const Key& key);
  // Returns false if the text is not what the file's name promises.
  bool take_text(Catalog::File& file, const std::string& text);

  Context& context_;
  Catalog& catalog_;
  std::shared_ptr<Listing> listing_;
  std::set<std::string> unopened_;
  bool has_demand_ = false, is_hurried_ = true, is_loaded_ = false;
  uint64_t last_full_ = 0, listed_unix_ms_ = 0;
  Tally denials_;
  Time earliest_, idle_until_, next_full_;
  Channel channel_;
};

}  // namespace kvside::object_store
