// Each of UCX's atomics in both widths, on a word that the process reaches through the NIC, with every value checked.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>

static ucp_worker_h worker;
static ucp_ep_h self;
static ucp_rkey_h key;
static uint64_t word;

static void must(ucs_status_t status) {
    if (status == UCS_OK) return;
    printf("%s\n", ucs_status_string(status));
    exit(1);
}

static void finish(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) {
        must(UCS_PTR_STATUS(request));
        return;
    }
    while (ucp_request_check_status(request) == UCS_INPROGRESS) ucp_worker_progress(worker);
    must(ucp_request_check_status(request));
    ucp_request_free(request);
}

static void connect_to_self(void) {
    const ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                   .features = UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64};
    ucp_context_h context;
    must(ucp_init(&features, NULL, &context));
    must(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
    ucp_address_t* address;
    size_t length;
    must(ucp_worker_get_address(worker, &address, &length));
    must(ucp_ep_create(worker, &(ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address},
                       &self));
    const ucp_mem_map_params_t range = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                        .address = &word,
                                        .length = sizeof word};
    ucp_mem_h memory;
    must(ucp_mem_map(context, &range, &memory));
    void* packed;
    must(ucp_rkey_pack(context, memory, &packed, &length));
    must(ucp_ep_rkey_unpack(self, packed, &key));
}

// A compare-and-swap takes its new value from the reply's buffer.
static int is_right(ucp_atomic_op_t operation, size_t width, uint64_t before, uint64_t operand, uint64_t swap,
                    uint64_t after) {
    const uint64_t mask = width == sizeof word ? UINT64_MAX : UINT32_MAX;
    uint64_t reply = swap;
    const ucp_request_param_t request = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                         .datatype = ucp_dt_make_contig(width),
                                         .reply_buffer = &reply};
    word = before;
    finish(ucp_atomic_op_nbx(self, operation, &operand, 1, (uintptr_t)&word, key, &request));
    if ((reply & mask) == (before & mask) && word == ((before & ~mask) | (after & mask))) return 1;
    printf("operation %d of %zu bytes fetched %" PRIx64 " and left %" PRIx64 "\n", operation, width, reply, word);
    return 0;
}

int main(void) {
    const uint64_t old = 0x01234567f9abcdefU;
    const uint64_t given = 0x1f2e3d4c5b6a7988U;
    const uint64_t swap = 0x1122334455667788U;
    connect_to_self();
    int right = 0;
    for (size_t width = 4; width <= 8; width += 4) {
        right += is_right(UCP_ATOMIC_OP_ADD, width, old, given, 0, old + given);
        right += is_right(UCP_ATOMIC_OP_AND, width, old, given, 0, old & given);
        right += is_right(UCP_ATOMIC_OP_OR, width, old, given, 0, old | given);
        right += is_right(UCP_ATOMIC_OP_XOR, width, old, given, 0, old ^ given);
        right += is_right(UCP_ATOMIC_OP_SWAP, width, old, given, 0, given);
        right += is_right(UCP_ATOMIC_OP_CSWAP, width, old, old, swap, swap);
        right += is_right(UCP_ATOMIC_OP_CSWAP, width, old, given, swap, old);
    }
    printf("%d of 14 are right\n", right);
    return right != 14;
}
