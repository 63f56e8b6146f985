#include "stand_in/ptx.hpp"

#include <algorithm>
#include <cctype>
#include <map>
#include <set>

#include "core/check.hpp"
#include "core/host_device.hpp"

namespace tokenferry::stand_in {
namespace {

using Words = std::vector<std::string>;

Words split_at(std::string_view text, std::string_view separators) {
  Words words;
  for (std::size_t at = 0; (at = text.find_first_not_of(separators, at)) != std::string::npos;) {
    const std::size_t end = std::min(text.find_first_of(separators, at), text.size());
    words.emplace_back(text.substr(at, end - at));
    at = end;
  }
  return words;
}

constexpr std::string_view kBlank = " \t\n";

Opcode read_opcode(const std::string& text) {
  static const std::set<std::string> types{"pred", "b8",  "b16",  "b32",   "b64",    "u8",    "u16",
                                           "u32",  "u64", "s8",   "s16",   "s32",    "s64",   "f16",
                                           "f32",  "f64", "bf16", "f16x2", "bf16x2", "e4m3x2"};
  Opcode opcode;
  for (const std::string& word : split_at(text, ".")) {
    if (types.contains(word)) {
      opcode.types.push_back(word);
    } else {
      opcode.name += opcode.name.empty() ? word : "." + word;
    }
  }
  return opcode;
}

/// Visits what an instruction reads, and then what it is sure to write.
void each_register(Instruction& one, const auto& visit) {
  if (one.guard >= 0) visit(one.guard, false);
  for (int i = one.count - 1; i >= 0; --i) {
    if (one.operands[i] >= kSpecials) visit(one.operands[i], i < one.written && one.guard < 0);
  }
}

/// Gives one register to values that live within a basic block and not at the same time. PTX has
/// a register for every value, which is too much for the host's caches.
void share_registers(Program& program, const std::set<std::size_t>& targets) {
  struct Life {
    std::size_t block = 0;
    std::size_t last = 0;
    bool seen = false;
    bool brief = false;
    int slot = -1;
  };
  std::vector<Life> lives(program.registers);
  std::size_t block = 0;
  for (std::size_t at = 0; at < program.code.size(); ++at) {
    if (targets.contains(at)) block = at;
    each_register(program.code[at], [&](int name, bool written) {
      Life& life = lives[name];
      life = {block, at, true, life.seen ? life.brief && life.block == block : written};
    });
  }
  program.registers = kSpecials;
  std::vector<int> unused;
  for (std::size_t at = 0; at < program.code.size(); ++at) {
    std::set<int> ended;
    each_register(program.code[at], [&](int& name, bool /*written*/) {
      Life& life = lives[name];
      if (life.slot < 0 && life.brief && !unused.empty()) {
        life.slot = unused.back();
        unused.pop_back();
      }
      if (life.slot < 0) life.slot = program.registers++;
      if (life.brief && life.last == at) ended.insert(life.slot);
      name = life.slot;
    });
    unused.insert(unused.end(), ended.begin(), ended.end());
  }
}

class Parser {
 public:
  Program parse(std::string_view module, const std::string& name) {
    const std::size_t entry = module.find(concat(".entry ", name, "("));
    if (entry == std::string::npos) throw Fault(concat("no PTX for ", name));
    for (const char* start : {"\n.global ", "\n.const ", "\n.shared "}) {
      for (std::size_t at = 0; (at = module.find(start, at)) != std::string::npos; ++at) {
        const std::string_view text = module.substr(at, module.find(';', at) - at);
        variables_[split_at(text.substr(0, text.find_first_of("[=")), kBlank).back()] = text;
      }
    }
    module_ = module;
    program_.constants.emplace_back();  // The start of dynamic shared memory.
    const std::size_t open = module.find('(', entry) + 1;
    const std::size_t close = module.find(')', open);
    const std::size_t body = module.find('{', close);
    const Words parameters = split_at(module.substr(open, close - open), ",");
    if (parameters.size() != 1) throw Fault(concat(name, " does not take one struct"));
    declare(parameters[0]);
    const Words bounds = split_at(module.substr(close + 1, body - close - 1), " \t\n,");
    if (!bounds.empty() && bounds[0] == ".maxntid") program_.most_threads = std::stoi(bounds[1]);
    read_body(module.substr(body));
    std::set<std::size_t> targets;
    for (const auto& [at, label] : branches_) {
      program_.code[at].offset = static_cast<std::int64_t>(labels_.at(label));
      targets.insert(labels_.at(label));
    }
    program_.constants[0].fill(program_.shared_bytes);
    share_registers(program_, targets);
    return std::move(program_);
  }

 private:
  void read_body(std::string_view text) {
    std::size_t at = 0;
    do {
      at = text.find_first_not_of(kBlank, at);
      const std::size_t word = text.find_first_of(" \t\n.;:", at);
      if (text[at] == '{') {
        scopes_.emplace_back();
        ++at;
      } else if (text[at] == '}') {
        scopes_.pop_back();
        ++at;
      } else if (text.substr(at, 2) == "//") {
        at = text.find('\n', at);
      } else if (text[word] == ':') {
        const std::string label(text.substr(at, word - at));
        if (!labels_.emplace(label, program_.code.size()).second) throw Fault("twice: " + label);
        at = word + 1;
      } else {
        const std::size_t end = text.find(';', at);
        const std::string_view statement = text.substr(at, end - at);
        statement[0] == '.' ? declare(statement) : add_instruction(statement);
        at = end + 1;
      }
    } while (!scopes_.empty());
  }

  void declare(std::string_view text) {
    const Words words = split_at(text, " \t\n,[]={}");
    if (words[0] == ".pragma") return;
    if (words[0] == ".reg") {
      for (const std::string& name : words) {
        if (name[0] != '.' && !name.ends_with('>')) scopes_.back()[name] = program_.registers++;
      }
      return;
    }
    const auto name = std::ranges::find_if(words, [](const std::string& word) {
      return word[0] != '.' && std::isdigit(word[0]) == 0;
    });
    const auto align = std::ranges::find(words, ".align");
    const int element = std::stoi((name - 1)->substr(2)) / 8;
    const bool array = text.find('[') != std::string::npos;
    const std::size_t bytes = (array ? std::stoull(name[1]) : 1) * element;
    const auto place = [&](std::size_t& used) {
      used = round_up(static_cast<std::int64_t>(used),
                      align == words.end() ? element : std::stoi(align[1]));
      symbols_[*name] = used;
      used += bytes;
    };
    if (words[0] == ".shared") {
      place(program_.shared_bytes);
      program_.shared_bytes = round_up(static_cast<std::int64_t>(program_.shared_bytes), 16);
    } else if (words[0] == ".local") {
      place(program_.local_bytes);
    } else if (words[0] == ".param") {
      place(program_.parameter_bytes);
    } else if ((words[0] == ".global" || words[0] == ".const") && element == 1) {
      std::size_t used = program_.tables.size();
      place(used);
      program_.tables.resize(used);
      std::transform(name + (array ? 2 : 1), words.end(), &program_.tables[used - bytes],
                     [](const std::string& value) { return std::byte(std::stoi(value)); });
      if (words[0] == ".global") symbols_[*name] += base_of(Space::constant);
    } else {
      throw Fault(concat("unknown declaration: ", text));
    }
  }

  int constant(std::uint64_t value) {
    const auto [known, added] = constants_.emplace(value, program_.constants.size());
    if (added) program_.constants.emplace_back().fill(value);
    return ~known->second;
  }

  int operand(const std::string& word) {
    static const std::map<std::string, int> specials{
        {"%tid.x", kThread}, {"%ntid.x", kThreads},    {"%ctaid.x", kBlock}, {"%nctaid.x", kBlocks},
        {"%laneid", kLane},  {"%globaltimer", kTimer}, {"_", kSink}};
    for (std::size_t depth = scopes_.size(); depth-- > 0;) {
      if (scopes_[depth].contains(word)) return scopes_[depth].at(word);
    }
    if (specials.contains(word)) return specials.at(word);
    if (!symbols_.contains(word) && variables_.contains(word)) declare(variables_.at(word));
    if (symbols_.contains(word)) return constant(symbols_.at(word));
    if (word.starts_with("0f") || word.starts_with("0F"))
      return constant(std::stoull(word.substr(2), nullptr, 16));
    if (word[0] == '-' || std::isdigit(word[0]) != 0)
      return constant(std::stoull(word, nullptr, 0));
    if (word[0] != '%' && module_.find(" " + word + "[];") != std::string::npos) return ~0;
    const std::string kind = word.substr(0, word.find_first_of("0123456789"));
    static const std::set<std::string> kinds{"%p", "%r", "%rs", "%rd", "%f", "%fd", "%SP", "%SPL"};
    if (!kinds.contains(kind)) throw Fault(concat("unknown operand: ", word));
    return scopes_.front()[word] = program_.registers++;
  }

  void add_instruction(std::string_view text) {
    Instruction& one = program_.code.emplace_back();
    one.text = text;
    Words words = split_at(text, " \t\n,|{}");
    if (words[0][0] == '@') {
      one.guard_negated = words[0][1] == '!';
      one.guard = operand(words[0].substr(one.guard_negated ? 2 : 1));
      words.erase(words.begin());
    }
    const Opcode opcode = read_opcode(words[0]);
    if (opcode.name == "bra" || opcode.name == "bra.uni") {
      one.flow = Flow::branch;
      branches_[program_.code.size() - 1] = words[1];
      return;
    }
    if (words.size() > one.operands.size() + 1) throw Fault(concat("unknown instruction: ", text));
    for (std::size_t i = 1; i < words.size(); ++i) {
      const Words parts = split_at(words[i], "[]+");
      one.operands[one.count++] = operand(parts[0]);
      if (parts.size() > 1) one.offset = std::stoll(parts[1], nullptr, 0);
    }
    // The first operand is written, be it a vector or a pair, unless the decoder knows better.
    const std::string_view rest = text.substr(text.find(words[0]) + words[0].size());
    const bool vector = rest.find('{') < rest.find(',');
    one.written =
        static_cast<int>(split_at(rest.substr(0, rest.find(vector ? '}' : ',')), ",|").size());
    for (const auto decode :
         {decode_arithmetic, decode_conversion, decode_access, decode_copy, decode_collective}) {
      if (one.run == nullptr) one.run = decode(opcode, one);
    }
    if (one.run == nullptr) throw Fault(concat("unknown instruction: ", text));
  }

  Program program_;
  std::vector<std::map<std::string, int>> scopes_;
  std::map<std::string, std::uint64_t> symbols_;
  std::string_view module_;
  std::map<std::string, std::string_view>
      variables_;  // Of the module: declared at their first use.
  std::map<std::uint64_t, int> constants_;
  std::map<std::string, std::size_t> labels_;
  std::map<std::size_t, std::string> branches_;
};

}  // namespace

Program parse_kernel(std::string_view module, const std::string& name) {
  return Parser().parse(module, name);
}

}  // namespace tokenferry::stand_in
