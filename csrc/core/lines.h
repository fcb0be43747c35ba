// The line syntax that all formats of programs share.
#pragma once

#include <charconv>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "core/error.h"

namespace ortweld {

// The words of one line, taken from the front.
class Words {
 public:
  explicit Words(std::string_view line) : rest_(line) {}

  bool empty() const { return peek().empty(); }
  std::string_view peek() const;
  std::string_view next();
  bool accept(std::string_view word);
  void skip_rest() { rest_ = {}; }

  // A `%n` with n < defined.
  int value(int defined);

  // `%n =`, where n must be `id`.
  void definition(int id);

 private:
  std::string_view rest_;
};

template <class T>
T parse_number(std::string_view word) {
  T number{};
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
  if (error != std::errc() || end != word.data() + word.size()) fail("bad number ", excerpt(word));
  return number;
}

// The position of `word` among `names`.
size_t parse_choice(std::string_view word, std::span<const std::string_view> names,
                    std::string_view what);

// Checks the size and the version line, then hands over each further line, which must be used up.
// Errors gain the line number.
void parse_lines(std::string_view text, int version, const std::function<void(Words&)>& parse_line);

}  // namespace ortweld
