// Writes WQEs to the exported ring of a queue pair that is connected to itself, and rings its doorbell.
//
// An input is a byte that chooses the transport, then records: a byte of choices, and a WQE as long as its DS says.
// Keys and addresses differ from run to run, so an input names them by tokens.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "fuzz/target.hpp"
#include "mlx5/rings.hpp"

namespace anyverbs::fuzz {
namespace {

using namespace test;

constexpr std::size_t unit = 16;
constexpr std::uint32_t guard = 4 * kib;
constexpr std::uint32_t region_size = 16 * kib;

enum Choice : std::uint8_t { own_number = 1, own_destination = 2, ring_now = 4 };

// In the upper three bytes of a word. The last byte chooses a key.
constexpr std::uint32_t key_token = 0x4b455900;
enum KeyName : std::uint8_t { region, first_indirect, second_indirect, window };
// In the upper six bytes of a long word. The rest is a signed offset into the region.
constexpr std::uint64_t address_token = 0x4144445245530000;

constexpr std::array kinds{Kind::rc, Kind::uc, Kind::ud, Kind::dc};

const Device& device() {
    static const Device opened = [] {
        setenv("ANYVERBS_NIC", "mlx5", 1);
        setenv("ANYVERBS_QUIET", "on", 0);
        return Device();
    }();
    return opened;
}

Wishes wishes_for(Kind kind) {
    return {.kind = kind,
            .operations = kind == Kind::rc || kind == Kind::dc ? std::uint64_t{MLX5DV_QP_EX_WITH_MEMCPY} : 0,
            .options = {.bytes = 4 * kib, .depth = 64, .timeout = 1, .retries = 0, .rnr_retries = 0}};
}

using IndirectKey = std::unique_ptr<mlx5dv_mkey, int (*)(mlx5dv_mkey*)>;

IndirectKey make_indirect_key() {
    mlx5dv_mkey_init_attr wanted{device().pd.get(), MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT, 8};
    IndirectKey key(mlx5dv_create_mkey(&wanted), mlx5dv_destroy_mkey);
    must(key ? 0 : -1);
    return key;
}

class Bench {
public:
    explicit Bench(Kind kind) : party_(device(), wishes_for(kind)) {
        party_.connect(party_.card());
        for (const std::uint32_t length : {64U, 4 * kib, 4 * kib, 4 * kib}) party_.receive(length);
        std::memset(memory_.data() + guard, 1, region_size);
        sends_.emplace(party_.qp.get());
        completions_.emplace(party_.send_cq.get());
    }

    // False if the ring has no room for it and the closing NOP.
    bool write(unsigned choices, std::span<const std::uint8_t> bytes) {
        Wqe wqe(party_, MLX5_OPCODE_NOP);
        while (wqe.bytes().size() < bytes.size()) wqe.put(0, 8);
        std::ranges::copy(bytes, wqe.bytes().begin());
        replace_tokens(wqe);
        if ((choices & own_number) != 0) wqe.set(4, party_.qp->qp_num, 3);
        if ((choices & own_destination) != 0 && bytes.size() > unit)
            wqe.set(unit + 9, party_.peer.address.qp_number, 3);
        if (sends_->produced + wqe.blocks() >= sends_->view.sq.wqe_cnt) return false;
        sends_->write(wqe);
        if ((choices & ring_now) != 0) sends_->ring();
        return true;
    }

    // Returns whether all the work succeeded.
    bool finish() {
        const unsigned last = sends_->post(Wqe(party_, MLX5_OPCODE_NOP));
        bool failed = false;
        for (int seen = -1; seen != static_cast<int>(last);) {
            // A poll attends to the doorbells at once.
            ibv_wc ignored{};
            wait_until([&] { return ibv_poll_cq(party_.receive_cq.get(), 1, &ignored) == 0 && completions_->ready(); });
            const Cqe cqe = completions_->take();
            if (static_cast<int>(cqe.counter()) <= seen || cqe.counter() > last) give_up("a completion is out of turn");
            const bool is_error = cqe.opcode() == MLX5_CQE_REQ_ERR;
            if (failed && !(is_error && cqe.syndrome() == MLX5_CQE_SYNDROME_WR_FLUSH_ERR))
                give_up("work ran after an error");
            failed = is_error;
            seen = static_cast<int>(cqe.counter());
        }
        static const std::array<std::uint8_t, guard>
            zeros{};  // Under a fuzzer, untouched() would take most of the time.
        if (std::memcmp(memory_.data(), zeros.data(), guard) != 0 ||
            std::memcmp(memory_.data() + guard + region_size, zeros.data(), guard) != 0)
            give_up("memory outside the region was written");
        return !failed;
    }

    [[nodiscard]] const Party& party() const { return party_; }

private:
    void replace_tokens(Wqe& wqe) const {
        const std::array keys{region_->lkey, indirect_[0]->lkey, indirect_[1]->lkey, window_->rkey};
        const Bytes bytes = wqe.bytes();
        for (std::size_t at = 0; at < bytes.size(); at += 4) {
            if (big_endian(bytes, at, 3) == key_token >> 8) wqe.set(at, keys.at(bytes[at + 3] % keys.size()), 4);
            if (at % 8 == 0 && big_endian(bytes, at, 6) == address_token >> 16)
                wqe.set(at, remote_of(region_.get()).address + static_cast<std::int16_t>(big_endian(bytes, at + 6, 2)),
                        8);
        }
    }

    Mapping memory_{guard + region_size + guard};
    Owned<ibv_mr> region_ = device().enrol(memory_.bytes(guard, region_size), full_access | IBV_ACCESS_MW_BIND);
    std::array<IndirectKey, 2> indirect_{make_indirect_key(), make_indirect_key()};
    Owned<ibv_mw> window_ = own(ibv_alloc_mw(device().pd.get(), IBV_MW_TYPE_2));
    Party party_;
    std::optional<SendRing> sends_;
    std::optional<CompletionRing> completions_;
};

bool succeeds(std::span<const std::uint8_t> input) {
    Bench bench(kinds.at(input[0] % kinds.size()));
    for (input = input.subspan(1); input.size() > unit;) {
        const std::size_t length = std::min(std::max(input[8] & 63U, 1U) * unit, (input.size() - 1) / unit * unit);
        if (!bench.write(input[0], input.subspan(1, length))) break;
        input = input.subspan(1 + length);
    }
    return bench.finish();
}

ibv_sge piece(std::uint32_t offset, std::uint32_t length) { return {address_token + offset, length, key_token}; }
Remote place(std::uint32_t offset) { return {address_token + offset, key_token}; }

// Gives that key every right, and `length` bytes from address 0. Its entries are to follow.
Wqe umr(const Party& party, KeyName key, std::uint32_t entries, std::uint32_t length) {
    constexpr std::uint64_t mask = MLX5_WQE_UMR_CTRL_MKEY_MASK_LEN | MLX5_WQE_UMR_CTRL_MKEY_MASK_FREE |
                                   MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_LOCAL_WRITE |
                                   MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_REMOTE_READ |
                                   MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_REMOTE_WRITE;
    Wqe wqe(party, MLX5_OPCODE_UMR, signal_bit, key_token + key);
    while (wqe.bytes().size() < 128) wqe.put(0, 8);
    wqe.set(16, MLX5_WQE_UMR_CTRL_FLAG_INLINE, 1).set(20, entries, 2).set(24, mask, 8);
    return wqe.set(66, 0x78, 1).set(88, length, 8);
}

std::vector<std::vector<Wqe>> scripts_for(const Party& party) {
    const Kind kind = party.wishes.kind;
    std::array<std::uint8_t, 21> text{1, 2, 3};
    std::vector<std::vector<Wqe>> scripts{
        {Wqe(party, MLX5_OPCODE_SEND).pointer(piece(0, 10)).inline_data(Bytes(text).first(5)),
         Wqe(party, MLX5_OPCODE_NOP, 0), Wqe(party, MLX5_OPCODE_SEND_IMM).inline_data(text).pointer(piece(9, 3000))}};
    if (kind == Kind::ud) return scripts;
    scripts.push_back({Wqe(party, MLX5_OPCODE_RDMA_WRITE).remote(place(region_size - 100)).pointer(piece(0, 100)),
                       Wqe(party, MLX5_OPCODE_RDMA_WRITE_IMM).remote(place(0)).inline_data(text)});
    if (kind == Kind::uc) return scripts;
    scripts.push_back(
        {Wqe(party, MLX5_OPCODE_RDMA_READ).remote(place(0)).pointer(piece(region_size - 50, 50)).pointer(piece(99, 7)),
         Wqe(party, MLX5_OPCODE_ATOMIC_FA).remote(place(8)).operands(1).pointer(piece(0, 8)),
         Wqe(party, MLX5_OPCODE_ATOMIC_CS).remote(place(region_size - 8)).operands(1, 2).pointer(piece(0, 8))});
    if (kind == Kind::dc) return scripts;
    Wqe copy(party, MLX5_OPCODE_MMO);
    copy.set(0, 1, 1).put(0, 8).put(0, 8).pointer({0, 200, key_token + second_indirect}).pointer(piece(5000, 200));
    Wqe strided = umr(party, second_indirect, 3, 300);
    strided.put(30, 4).put(0x400, 4).put(10, 4).put(2, 4);
    strided.pointer({address_token, 40 << 16 | 20, key_token}).pointer({0, 10 << 16 | 10, key_token + first_indirect});
    scripts.push_back(
        {umr(party, first_indirect, 2, 300).pointer(piece(0, 100)).pointer(piece(region_size - 200, 200)), strided,
         copy, Wqe(party, MLX5_OPCODE_RDMA_WRITE).remote({50, key_token + second_indirect}).pointer(piece(900, 250))});
    scripts.push_back({umr(party, window, 1, 100).pointer(piece(0, 100)),
                       Wqe(party, MLX5_OPCODE_RDMA_READ).remote({0, key_token + window}).pointer(piece(200, 100)),
                       Wqe(party, MLX5_OPCODE_SEND_INVAL, signal_bit, key_token + window).inline_data(text)});
    return scripts;
}

}  // namespace

void run(std::span<const std::uint8_t> input) {
    if (!input.empty()) succeeds(input);
}

std::vector<Input> seeds() {
    std::vector<Input> all;
    for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
        const unsigned choices = own_number | (kinds.at(kind) >= Kind::ud ? own_destination : 0);
        for (std::vector<Wqe>& script : scripts_for(Bench(kinds.at(kind)).party())) {
            Input& input = all.emplace_back(1, kind);
            for (Wqe& wqe : script) {
                input.push_back(choices);
                std::ranges::copy(wqe.bytes(), std::back_inserter(input));
            }
            // Otherwise the fuzzer would start from work that goes no further than the first check.
            if (!succeeds(input)) give_up("seed " + std::to_string(all.size() - 1) + " fails");
        }
    }
    return all;
}

}  // namespace anyverbs::fuzz
