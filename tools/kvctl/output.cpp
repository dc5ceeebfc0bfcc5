#include "kvctl/output.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/bytes.h"
#include "base/size.h"

namespace kvctl {
namespace {

using Cells = std::vector<std::string>;

std::string to_json(const Record& record) {
  auto object = nlohmann::ordered_json::object();
  for (const Field& field : record) std::visit([&](const auto& value) { object[field.name] = value; }, field.value);
  return object.dump();
}

std::string format_duration(uint64_t ms) {
  const uint64_t seconds = ms / 1000;
  if (seconds == 0) return fmt::format("{} ms", ms);
  if (seconds < 60) return fmt::format("{} s", seconds);
  if (seconds < 3600) return fmt::format("{} min", seconds / 60);
  return fmt::format("{} h {} min", seconds / 3600, seconds / 60 % 60);
}

std::string to_text(Style style, const Field& field) {
  if (const auto* real = std::get_if<double>(&field.value)) return fmt::format("{:.3f}", *real);
  if (const auto* number = std::get_if<uint64_t>(&field.value); number != nullptr && style == Style::kTerminal) {
    if (field.name == "size" || field.name.find("bytes_") != std::string::npos) return kvside::format_size(*number);
    if (field.name.ends_with("_ms")) return format_duration(*number);
  }
  return std::visit([](const auto& value) { return fmt::to_string(value); }, field.value);
}

Cells to_cells(Style style, const Record& record) {
  Cells cells;
  for (const Field& field : record) cells.push_back(to_text(style, field));
  return cells;
}

// At a terminal, a duration brings its own unit.
std::string label(const std::string& name) { return name.substr(0, name.size() - (name.ends_with("_ms") ? 3 : 0)); }

std::string heading(std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::toupper(c); });
  return name;
}

void print_aligned(size_t rows, const std::function<Record(size_t)>& make_row) {
  const Record first = make_row(0);
  Cells headings;
  for (const Field& field : first) headings.push_back(heading(label(field.name)));

  std::vector<size_t> widths(first.size());
  const auto measure = [&](const Cells& cells) {
    for (size_t i = 0; i < widths.size(); ++i) widths[i] = std::max(widths[i], cells.at(i).size());
  };
  const auto print = [&](const Cells& cells) {
    std::string line;
    for (size_t i = 0; i < widths.size(); ++i) {
      const bool text = std::holds_alternative<std::string>(first[i].value);
      line += fmt::format(fmt::runtime(text ? "{:<{}}  " : "{:>{}}  "), cells.at(i), widths[i]);
    }
    std::cout << line.substr(0, line.find_last_not_of(' ') + 1) << '\n';
  };

  measure(headings);
  for (size_t row = 0; row < rows; ++row) measure(to_cells(Style::kTerminal, make_row(row)));
  print(headings);
  for (size_t row = 0; row < rows; ++row) print(to_cells(Style::kTerminal, make_row(row)));
}

}  // namespace

void print_record(Style style, const Record& record) {
  if (style == Style::kJson) {
    std::cout << to_json(record) << '\n';
    return;
  }
  size_t width = 0;
  for (const Field& field : record) width = std::max(width, field.name.size());
  for (const Field& field : record) {
    const std::string start =
        style == Style::kTerminal ? fmt::format("{:<{}}  ", label(field.name), width) : field.name + '\t';
    std::cout << start << to_text(style, field) << '\n';
  }
}

void print_table(Style style, std::string_view name, size_t rows, const std::function<Record(size_t)>& make_row) {
  if (style == Style::kJson) {
    std::cout << '{' << nlohmann::ordered_json(name) << ":[";
    for (size_t row = 0; row < rows; ++row) std::cout << (row == 0 ? "" : ",") << to_json(make_row(row));
    std::cout << "]}\n";
  } else if (style == Style::kPlain) {
    for (size_t row = 0; row < rows; ++row) {
      std::cout << fmt::format("{}\n", fmt::join(to_cells(style, make_row(row)), "\t"));
    }
  } else if (rows == 0) {
    std::cout << "no " << name << '\n';
  } else {
    print_aligned(rows, make_row);
  }
}

void confirm(Style style, const Record& record, std::string_view sentence) {
  if (style == Style::kJson) print_record(style, record);
  if (style == Style::kTerminal) std::cout << sentence << '\n';
}

void print_error(std::string_view message) {
  std::string line = "kvctl: ";
  // The library's messages have their quotes and escapes already, so those two characters pass as they are.
  while (!message.empty()) {
    const size_t plain = std::min(message.find_first_of(R"("\)"), message.size());
    line.append(kvside::printable(message.substr(0, plain))).append(message.substr(plain, 1));
    message.remove_prefix(std::min(plain + 1, message.size()));
  }
  std::cerr << line + '\n';
}

std::string count_of(uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace kvctl
