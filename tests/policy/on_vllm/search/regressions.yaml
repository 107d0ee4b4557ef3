# Scenarios that the search once found a fault in, written out, as a seed stops meaning them when a
# generator changes. `holds` names a property. `only` narrows its complaints.

output lands after a preemption:
  holds: slots_rules
  scenario:
    shape: {max_model_len: 1024, kv_tokens: 1024}
    budget: 100
    seqs: 16
    arrivals:
    - {length: 84, output: 120, step: 2, priority: 1, family: 2, abort_after: 1}
    - {length: 527, output: 80, step: 1, priority: 1}
    - {length: 199, output: 120, step: 1, family: 2, abort_after: 1}
    - {length: 170, output: 80, step: 2, priority: 1}
    - {length: 167, output: 120, priority: 2}
    - {length: 2, output: 120, step: 6, priority: 1}
    - {length: 100, output: 120, step: 10, abort_after: 3}
    - {length: 756, output: 120, step: 9, family: 1}
    - {length: 165, output: 120, step: 12, priority: 1, family: 2}
    - {length: 100, output: 120, step: 8, priority: 1, family: 1, abort_after: 9}
    - {length: 1, output: 10, step: 12, family: 1}
    - {length: 236, output: 80, step: 1, priority: 2}
    - {length: 93, output: 80, step: 4, priority: 2, family: 1}
    - {length: 3, output: 120, step: 9, priority: 1, family: 1}
    slots: 3
    threshold: 100
    target_ms: 9
    caching: false
    by_priority: true
    stages: 2

every slot may be long:
  holds: slots_rules
  scenario:
    shape: {max_model_len: 1024, kv_tokens: 1024, block_size: 32}
    budget: 257
    seqs: 16
    arrivals:
    - {length: 707, output: 120, step: 8, family: 1, abort_after: 9}
    - {length: 126, output: 80, step: 6, family: 1, abort_after: 1}
    - {length: 78, output: 10, step: 1, family: 1}
    - {length: 159, output: 80, step: 7}
    - {length: 261, output: 80, step: 4}
    - {length: 138, output: 10, step: 2}
    - {length: 256, output: 120, step: 7, family: 1}
    - {length: 809, output: 120, family: 1}
    - {length: 139, output: 120, step: 1, abort_after: 9}
    - {length: 1, output: 10, step: 4}
    - {length: 3, output: 120, step: 10, family: 2}
    - {length: 584, output: 120, step: 7, family: 1}
    - {length: 144, output: 10, step: 12, family: 1, abort_after: 9}
    target_ms: 9
    caching: false
    overlapped: true
    drafter: true

one token is not padded:
  holds: slots_rules
  scenario:
    shape: {max_model_len: 1024, kv_tokens: 2400, block_size: 64, hybrid: true}
    budget: 257
    seqs: 16
    arrivals:
    - {length: 512, output: 15, step: 2, priority: 1}
    - {length: 87, output: 1, step: 4, priority: 1, family: 1}
    - {length: 2, output: 1, step: 7, priority: 2, family: 1}
    - {length: 858, output: 15, step: 9, family: 1}
    - {length: 1, output: 2, step: 1, priority: 2}
    - {length: 1, output: 1, step: 9, priority: 2, family: 2}
    - {length: 123, output: 5, step: 6, priority: 2, family: 1}
    - {length: 267, output: 2, step: 6, priority: 2}
    - {length: 430, output: 1, step: 7, priority: 1, family: 1}
    - {length: 800, output: 15, step: 1, priority: 2}
    - {length: 81, output: 15, step: 1, priority: 1, abort_after: 3}
    - {length: 26, output: 5, step: 2, abort_after: 1}
    threshold: 400
    target_ms: 5
    by_priority: true
    throttle_every: 3
    drafter: true

a window goes unused:
  holds: adaptive_rules
  scenario:
    shape: {max_model_len: 1024, kv_tokens: 21024, block_size: 8}
    budget: 70
    seqs: 16
    arrivals:
    - {length: 285, output: 2, step: 2, family: 2, abort_after: 9}
    - {length: 47, output: 2, step: 12}
    - {length: 1, output: 1, step: 7, family: 1}
    - {length: 128, output: 5, step: 4, priority: 1, family: 1, abort_after: 3}
    - {length: 892, output: 1}
    - {length: 217, output: 15, step: 12, priority: 2, family: 1}
    - {length: 692, output: 2, step: 7, priority: 2, family: 2, abort_after: 3}
    slots: 3
    threshold: 400
    target_ms: 5
    by_priority: true
    overlapped: true
    throttle_every: 2
    drafter: true

vLLM cuts at a junction:
  holds: adaptive_rules
  scenario:
    shape: {max_model_len: 1024, kv_tokens: 2400, block_size: 48, hybrid: true}
    budget: 128
    seqs: 4
    arrivals:
    - {length: 749, output: 15, step: 1, priority: 2}
    - {length: 792, output: 1, step: 7, priority: 2, family: 2, abort_after: 9}
    - {length: 182, output: 1, family: 1, abort_after: 3}
    - {length: 738, output: 15, step: 4, family: 1}
    - {length: 46, output: 1, step: 7, family: 2, abort_after: 3}
    - {length: 87, output: 15, step: 1, priority: 2}
    - {length: 200, output: 5, priority: 1}
    - {length: 3, output: 15, step: 1, priority: 1, family: 1, abort_after: 9}
    - {length: 729, output: 5, family: 1}
    - {length: 878, output: 15, step: 4, priority: 1, family: 2, abort_after: 1}
    slots: 3
    long_slots: 3
    by_priority: true
    overlapped: true
    drafter: true

the learned depth changes:
  holds: adaptive_rules
  scenario:
    shape: {max_model_len: 1024, kv_tokens: 21400, block_size: 48, hybrid: true}
    budget: 100
    seqs: 2
    arrivals:
    - {length: 3, output: 2, step: 2}
    - {length: 3, output: 1, step: 10, family: 1, abort_after: 9}
    - {length: 91, output: 5, step: 3}
    - {length: 724, output: 1, step: 11, family: 1}
    - {length: 220, output: 1}
    - {length: 649, output: 1, step: 8, family: 1}
    - {length: 797, output: 5, step: 1}
    - {length: 75, output: 2, step: 2, family: 1}
    - {length: 740, output: 5, step: 11}
    - {length: 863, output: 1, step: 12, family: 2}
    - {length: 81, output: 1, step: 11, family: 1}
    slots: 4
    long_slots: 1
    threshold: 100
    target_ms: 9
    overlapped: true
    stages: 2

the first in line waits for a prefix:
  holds: adaptive_rules
  scenario:
    shape: {max_model_len: 1024, kv_tokens: 22100, block_size: 8, window: 96}
    budget: 128
    seqs: 16
    arrivals:
    - {length: 3, output: 1}
    - {length: 767, output: 5, step: 7, family: 2, abort_after: 1}
    - {length: 238, output: 1, step: 9, priority: 1, family: 1}
    - {length: 665, output: 2, step: 5, priority: 1}
    - {length: 789, output: 1, priority: 2, family: 2, abort_after: 3}
    - {length: 684, output: 15, step: 5}
    - {length: 393, output: 2, step: 8, priority: 1, family: 2}
    - {length: 750, output: 15, step: 2, priority: 2, family: 1}
    - {length: 50, output: 2, step: 11, priority: 2, family: 1}
    - {length: 2, output: 15, step: 12, family: 2}
    - {length: 93, output: 5, step: 11, priority: 1, family: 1}
    - {length: 2, output: 2, step: 12, family: 2}
    - {length: 824, output: 15, step: 5, priority: 2, family: 1, abort_after: 9}
    threshold: 100
    target_ms: 5
    by_priority: true
    stages: 2

a prefix's only waiter is aborted:
  holds: adaptive_rules
  scenario:
    shape: {max_model_len: 1024, kv_tokens: 22100, window: 96}
    budget: 70
    seqs: 4
    arrivals:
    - {length: 2, output: 15, step: 11, priority: 2, family: 2, abort_after: 9, flex: true, ttft_ms: 270, itl_ms: 18}
    - {length: 283, output: 5, step: 9, priority: 2, family: 1, abort_after: 9, ttft_ms: 27}
    - {length: 73, output: 5, step: 6, abort_after: 1}
    - {length: 308, output: 1, step: 3, priority: 2, ttft_ms: 270}
    - {length: 558, output: 1, step: 12, family: 1, flex: true}
    - {length: 879, output: 5, step: 4, priority: 1, family: 1, abort_after: 3}
    - {length: 232, output: 5, family: 1, flex: true, ttft_ms: 27, itl_ms: 4.5}
    - {length: 263, output: 5, step: 1, priority: 2, abort_after: 9, itl_ms: 18}
    - {length: 221, output: 2, step: 3, family: 1, abort_after: 3, flex: true, ttft_ms: 27}
    - {length: 69, output: 2, step: 5, priority: 1, itl_ms: 18}
    slots: 4
    long_slots: 3
    threshold: 400
    target_ms: 9
    by_priority: true
    overlapped: true
    stages: 4
    throttle_every: 3
    ttft_ms: 90

one becomes ready in a standstill:
  holds: adaptive_rules
  scenario:
    shape: {max_model_len: 1024, kv_tokens: 1324, block_size: 32}
    budget: 70
    seqs: 4
    arrivals:
    - {length: 367, output: 2, step: 4, priority: 1, abort_after: 9}
    - {length: 44, output: 15, step: 2, family: 1}
    - {length: 2, output: 15, step: 6, priority: 2, family: 1}
    - {length: 530, output: 5, step: 1, family: 1}
    - {length: 829, output: 1, step: 5, family: 1, abort_after: 1}
    - {length: 213, output: 5, step: 1, priority: 1}
    - {length: 839, output: 2, step: 12, family: 2}
    - {length: 636, output: 15, step: 11, priority: 2, family: 2, abort_after: 3}
    slots: 3
    long_slots: 1
    caching: false
    by_priority: true
    stages: 4

flex work in a pipeline:
  holds: adaptive_rules
  scenario:
    shape: {max_model_len: 1024, kv_tokens: 22100, block_size: 32, window: 96}
    budget: 128
    seqs: 4
    arrivals:
    - {length: 125, output: 2, step: 8, priority: 1, family: 2, abort_after: 3, flex: true, itl_ms: 2.5}
    - {length: 661, output: 1, step: 11, priority: 1, family: 1, flex: true}
    - {length: 666, output: 15, step: 3, flex: true, ttft_ms: 150}
    - {length: 628, output: 5, step: 9, priority: 2, family: 2}
    - {length: 241, output: 2, step: 7, priority: 2, family: 2, abort_after: 9, ttft_ms: 15}
    - {length: 509, output: 1, step: 5, priority: 1, family: 2, abort_after: 9, ttft_ms: 150, itl_ms: 2.5}
    - {length: 106, output: 5, step: 11, priority: 2}
    - {length: 896, output: 1, step: 2, priority: 1, flex: true}
    - {length: 2, output: 5, step: 8, flex: true, ttft_ms: 150}
    - {length: 444, output: 5, step: 4, priority: 2, itl_ms: 2.5}
    - {length: 760, output: 1, step: 6, family: 2}
    slots: 4
    long_slots: 3
    threshold: 400
    target_ms: 5
    by_priority: true
    overlapped: true
    stages: 2
    throttle_every: 2
    ttft_ms: 50
    shed_late: true

the same, with a prompt waiting:
  holds: adaptive_rules
  scenario:
    shape: {max_model_len: 1024, kv_tokens: 1700, block_size: 48, hybrid: true}
    budget: 257
    seqs: 4
    arrivals:
    - {length: 1, output: 1, step: 11, priority: 2}
    - {length: 568, output: 1, step: 2, flex: true}
    - {length: 118, output: 5, step: 10, priority: 1, family: 1, flex: true, itl_ms: 4.5}
    - {length: 566, output: 2, step: 6, priority: 2, abort_after: 9, flex: true, ttft_ms: 270}
    - {length: 66, output: 2, step: 7, priority: 2, family: 2, flex: true, ttft_ms: 270}
    - {length: 429, output: 15, step: 11, priority: 2, family: 1}
    slots: 3
    threshold: 100
    target_ms: 9
    by_priority: true
    overlapped: true
    stages: 2
    throttle_every: 3
    ttft_ms: 90
    shed_late: true

the tier lacks a state:
  holds: shared_rules
  scenario:
    shape: {max_model_len: 1024, kv_tokens: 1400, block_size: 48, hybrid: true}
    budget: 257
    seqs: 16
    arrivals:
    - {length: 584, output: 20, step: 10, seconds: 0.016, priority: 1, family: 1, session: 0}
    - {length: 672, output: 20, step: 10, seconds: 0.086, priority: 1, family: 1, session: 0}
    - {length: 693, output: 20, step: 10, seconds: 0.079, priority: 1, family: 1, session: 0}
    - {length: 753, output: 5, step: 10, seconds: 0.075, priority: 1, family: 1, session: 0}
    - {length: 759, output: 1, step: 10, seconds: 0.088, priority: 1, family: 1, session: 0}
    - {length: 624, output: 5, step: 20, seconds: 0.018, session: 1}
    - {length: 698, output: 1, step: 20, seconds: 0.093, session: 1}
    - {length: 709, output: 5, step: 20, seconds: 0.096, session: 1}
    - {length: 730, output: 1, step: 20, seconds: 0.098, session: 1}
    - {length: 732, output: 5, step: 20, seconds: 0.005, session: 1}
    - {length: 500, output: 1, step: 1, seconds: 0.051, session: 2}
    - {length: 567, output: 5, step: 1, seconds: 0.019, session: 2}
    - {length: 469, output: 20, seconds: 0.083, family: 1, session: 3}
    - {length: 495, output: 20, seconds: 0.085, family: 1, abort_after: 5, session: 3}
    - {length: 567, output: 1, seconds: 0.018, family: 1, session: 3}
    - {length: 477, output: 20, step: 19, seconds: 0.006, session: 4}
    - {length: 501, output: 20, step: 19, seconds: 0.005, session: 4}
    slots: 3
    long_slots: 3
    threshold: 100
    target_ms: 9
    by_priority: true
    overlapped: true
    tier_tokens: 1500

held prompts keep falling due:
  holds: holding_rules
  scenario:
    shape: {max_model_len: 1024, kv_tokens: 1024, block_size: 32}
    budget: 100
    seqs: 16
    arrivals:
    - {length: 525, output: 1, step: 3, seconds: 0.02, priority: 1, session: 0}
    - {length: 596, output: 20, step: 3, seconds: 0.016, priority: 1, session: 0}
    - {length: 655, output: 20, step: 3, seconds: 0.061, priority: 1, abort_after: 2, session: 0}
    - {length: 738, output: 1, step: 3, seconds: 0.023, priority: 1, abort_after: 1, session: 0}
    - {length: 780, output: 5, step: 3, seconds: 0.091, priority: 1, session: 0}
    - {length: 539, output: 1, step: 7, seconds: 0.009, priority: 1, session: 1}
    - {length: 583, output: 20, step: 7, seconds: 0.033, priority: 1, abort_after: 1, session: 1}
    - {length: 651, output: 20, step: 7, seconds: 0.099, priority: 1, abort_after: 2, session: 1}
    - {length: 712, output: 5, step: 7, seconds: 0.057, priority: 1, session: 1}
    - {length: 747, output: 20, step: 7, seconds: 0.033, priority: 1, session: 1}
    - {length: 626, output: 5, step: 13, seconds: 0.006, priority: 1, session: 2}
    - {length: 676, output: 20, step: 13, seconds: 0.041, priority: 1, session: 2}
    - {length: 728, output: 20, step: 13, seconds: 0.005, priority: 1, session: 2}
    - {length: 799, output: 1, step: 13, seconds: 0.008, priority: 1, session: 2}
    - {length: 839, output: 1, step: 13, seconds: 0.011, priority: 1, session: 2}
    - {length: 517, output: 1, step: 15, seconds: 0.029, priority: 1, session: 3}
    - {length: 588, output: 1, step: 15, seconds: 0.075, priority: 1, abort_after: 1, session: 3}
    - {length: 651, output: 1, step: 15, seconds: 0.076, priority: 1, session: 3}
    - {length: 713, output: 20, step: 15, seconds: 0.027, priority: 1, session: 3}
    - {length: 734, output: 5, step: 15, seconds: 0.079, priority: 1, session: 3}
    - {length: 608, output: 20, step: 16, seconds: 0.02, priority: 1, session: 4}
    - {length: 650, output: 5, step: 16, seconds: 0.061, priority: 1, session: 4}
    - {length: 486, output: 20, step: 8, seconds: 0.093, priority: 1, session: 5}
    - {length: 546, output: 1, step: 8, seconds: 0.033, priority: 1, session: 5}
    - {length: 562, output: 20, step: 8, seconds: 0.005, priority: 1, session: 5}
    - {length: 500, output: 5, step: 16, seconds: 0.041, family: 1, session: 6}
    - {length: 517, output: 5, step: 16, seconds: 0.072, family: 1, abort_after: 5, session: 6}
    threshold: 400
    by_priority: true
    cold_wait_s: 0.15

the overdue shares a prefix:
  holds: holding_rules
  scenario:
    shape: {max_model_len: 1024, kv_tokens: 1024, block_size: 8}
    budget: 70
    seqs: 2
    arrivals:
    - {length: 640, output: 20, step: 10, seconds: 0.096, session: 0}
    - {length: 674, output: 20, step: 10, seconds: 0.089, abort_after: 5, session: 0}
    - {length: 493, output: 20, step: 11, seconds: 0.067, family: 1, session: 1}
    - {length: 577, output: 5, step: 11, seconds: 0.05, family: 1, session: 1}
    - {length: 586, output: 5, step: 11, seconds: 0.022, family: 1, session: 1}
    - {length: 628, output: 1, step: 11, seconds: 0.084, family: 1, session: 1}
    - {length: 583, output: 20, step: 5, seconds: 0.067, session: 2}
    - {length: 650, output: 5, step: 5, seconds: 0.072, session: 2}
    - {length: 707, output: 20, step: 5, seconds: 0.093, abort_after: 1, session: 2}
    - {length: 745, output: 20, step: 5, seconds: 0.002, session: 2}
    - {length: 556, output: 1, step: 14, seconds: 0.064, family: 1, session: 3}
    - {length: 593, output: 5, step: 14, seconds: 0.035, family: 1, session: 3}
    - {length: 664, output: 20, step: 14, seconds: 0.034, family: 1, abort_after: 5, session: 3}
    - {length: 740, output: 1, step: 14, seconds: 0.08, family: 1, session: 3}
    - {length: 596, output: 20, step: 5, seconds: 0.068, family: 1, session: 4}
    - {length: 683, output: 1, step: 5, seconds: 0.062, family: 1, abort_after: 5, session: 4}
    - {length: 709, output: 20, step: 5, seconds: 0.061, family: 1, session: 4}
    - {length: 511, output: 20, step: 15, seconds: 0.014, family: 1, abort_after: 5, session: 5}
    - {length: 600, output: 1, step: 15, seconds: 0.018, family: 1, session: 5}
    - {length: 608, output: 20, step: 15, seconds: 0.059, family: 1, session: 5}
    - {length: 634, output: 5, step: 9, seconds: 0.08, session: 6}
    - {length: 657, output: 1, step: 9, seconds: 0.081, session: 6}
    - {length: 696, output: 1, step: 9, seconds: 0.016, session: 6}
    - {length: 713, output: 20, step: 9, seconds: 0.011, abort_after: 1, session: 6}
    - {length: 737, output: 1, step: 9, seconds: 0.047, abort_after: 2, session: 6}
    slots: 3
    long_slots: 1
    threshold: 400
    target_ms: 5
    overlapped: true
    throttle_every: 2
    cold_wait_s: 0.4

three loads from the tier fill the cache:
  holds: shared_rules
  only: leak
  scenario:
    shape: {max_model_len: 1024, kv_tokens: 2100, window: 96}
    budget: 70
    seqs: 2
    arrivals:
    - {length: 635, output: 5, step: 3, seconds: 0.056, session: 0}
    - {length: 667, output: 20, step: 3, seconds: 0.046, session: 0}
    - {length: 736, output: 1, step: 3, seconds: 0.096, session: 0}
    - {length: 742, output: 20, step: 3, seconds: 0.011, session: 0}
    - {length: 540, output: 5, step: 2, seconds: 0.007, priority: 1, session: 1}
    - {length: 575, output: 1, step: 2, seconds: 0.068, priority: 1, session: 1}
    - {length: 608, output: 20, step: 2, seconds: 0.027, priority: 1, session: 1}
    - {length: 644, output: 20, step: 2, seconds: 0.071, priority: 1, session: 1}
    - {length: 671, output: 5, step: 2, seconds: 0.041, priority: 1, session: 1}
    - {length: 638, output: 1, step: 19, seconds: 0.017, abort_after: 2, session: 2}
    - {length: 655, output: 1, step: 19, seconds: 0.078, abort_after: 5, session: 2}
    - {length: 697, output: 1, step: 19, seconds: 0.056, session: 2}
    - {length: 466, output: 20, step: 17, seconds: 0.049, priority: 1, family: 1, session: 3}
    - {length: 541, output: 20, step: 17, seconds: 0.093, priority: 1, family: 1, session: 3}
    - {length: 547, output: 5, seconds: 0.082, priority: 1, session: 4}
    - {length: 559, output: 5, seconds: 0.01, priority: 1, session: 4}
    - {length: 619, output: 20, seconds: 0.06, priority: 1, session: 4}
    - {length: 664, output: 5, seconds: 0.094, priority: 1, abort_after: 1, session: 4}
    - {length: 698, output: 5, seconds: 0.038, priority: 1, abort_after: 2, session: 4}
    slots: 4
    threshold: 400
    target_ms: 9
    by_priority: true
    throttle_every: 2
    tier_tokens: 20000

a preempted request ends in a hold:
  holds: adaptive_rules
  only: leak
  scenario:
    shape: {max_model_len: 1024, kv_tokens: 1400, block_size: 64, hybrid: true}
    budget: 257
    seqs: 4
    arrivals:
    - {length: 1, output: 2, step: 11, priority: 2, flex: true}
    - {length: 720, output: 15, step: 3, itl_ms: 100}
    - {length: 703, output: 5, step: 9, priority: 2, family: 2, abort_after: 1, ttft_ms: 1500}
    - {length: 3, output: 2, step: 2, priority: 1, family: 2, flex: true, ttft_ms: 1500}
    - {length: 516, output: 5, step: 8, priority: 1, family: 2, abort_after: 1, flex: true}
    - {length: 2, output: 15, step: 2, priority: 2, itl_ms: 100}
    threshold: 400
    by_priority: true
    overlapped: true
    stages: 4
    ttft_ms: 500
    shed_late: true

drafts take a block more:
  holds: slots_rules
  scenario:
    shape: {max_model_len: 1024, kv_tokens: 1024, block_size: 8}
    budget: 257
    seqs: 16
    arrivals:
    - {length: 221, output: 120, step: 7, priority: 1, family: 2}
    - {length: 213, output: 120, step: 2, family: 2, abort_after: 3}
    - {length: 831, output: 120, step: 11, abort_after: 3}
    - {length: 243, output: 120, step: 11, priority: 2}
    - {length: 648, output: 10, step: 8, priority: 1}
    - {length: 255, output: 80, step: 10, priority: 1, family: 1, abort_after: 9}
    - {length: 614, output: 80, priority: 2, family: 1, abort_after: 1}
    - {length: 282, output: 120, step: 2}
    - {length: 127, output: 10, step: 9, priority: 1, family: 2}
    - {length: 242, output: 80, priority: 2, family: 2, abort_after: 1}
    - {length: 144, output: 10, step: 11, priority: 1, family: 2}
    - {length: 16, output: 80, step: 12, priority: 1, abort_after: 3}
    - {length: 1, output: 120, step: 5, priority: 2}
    slots: 4
    long_slots: 4
    threshold: 100
    target_ms: 5
    by_priority: true
    throttle_every: 2
    drafter: true

the tier has lost a shared prefix:
  holds: live_rules
  scenario:
    shape: {max_model_len: 1024, kv_tokens: 1324, block_size: 8}
    budget: 100
    seqs: 4
    arrivals:
    - {length: 513, output: 5, step: 18, seconds: 0.005, session: 0, ttft_ms: 27}
    - {length: 580, output: 5, step: 18, seconds: 0.056, abort_after: 5, session: 0, flex: true, ttft_ms: 270}
    - {length: 644, output: 1, step: 18, seconds: 0.002, session: 0, ttft_ms: 270}
    - {length: 709, output: 5, step: 18, seconds: 0.061, session: 0, ttft_ms: 27}
    - {length: 488, output: 5, step: 13, seconds: 0.067, session: 1, flex: true}
    - {length: 514, output: 1, step: 13, seconds: 0.098, session: 1}
    - {length: 562, output: 5, step: 13, seconds: 0.027, session: 1, ttft_ms: 27}
    - {length: 623, output: 5, step: 13, seconds: 0.029, abort_after: 1, session: 1, itl_ms: 18}
    - {length: 698, output: 5, step: 13, seconds: 0.015, abort_after: 5, session: 1, flex: true, ttft_ms: 27}
    - {length: 489, output: 1, step: 6, seconds: 0.088, abort_after: 1, session: 2, itl_ms: 4.5}
    - {length: 522, output: 20, step: 6, seconds: 0.007, session: 2, ttft_ms: 27, itl_ms: 4.5}
    - {length: 603, output: 1, step: 6, seconds: 0.034, session: 2, itl_ms: 18}
    - {length: 659, output: 20, step: 6, seconds: 0.052, session: 2, flex: true}
    - {length: 534, output: 5, step: 1, seconds: 0.013, abort_after: 2, session: 3, ttft_ms: 27}
    - {length: 589, output: 1, step: 1, seconds: 0.045, session: 3, ttft_ms: 270, itl_ms: 18}
    - {length: 592, output: 5, step: 1, seconds: 0.033, abort_after: 5, session: 3, flex: true}
    - {length: 635, output: 20, step: 1, seconds: 0.078, session: 3}
    - {length: 516, output: 20, step: 6, seconds: 0.053, family: 1, session: 4, flex: true, ttft_ms: 27}
    - {length: 548, output: 1, step: 6, seconds: 0.023, family: 1, abort_after: 1, session: 4}
    - {length: 580, output: 1, step: 6, seconds: 0.04, family: 1, session: 4, flex: true, ttft_ms: 27}
    - {length: 645, output: 5, step: 6, seconds: 0.095, family: 1, session: 4, flex: true}
    - {length: 702, output: 5, step: 6, seconds: 0.037, family: 1, abort_after: 1, session: 4, itl_ms: 18}
    - {length: 634, output: 5, step: 11, seconds: 0.061, session: 5, ttft_ms: 27}
    - {length: 646, output: 5, step: 11, seconds: 0.065, session: 5, flex: true, itl_ms: 4.5}
    - {length: 715, output: 1, step: 11, seconds: 0.033, session: 5}
    - {length: 749, output: 5, step: 11, seconds: 0.004, abort_after: 2, session: 5, flex: true}
    - {length: 797, output: 20, step: 11, seconds: 0.033, abort_after: 5, session: 5, flex: true, ttft_ms: 27}
    - {length: 534, output: 20, step: 5, seconds: 0.006, family: 1, session: 6, itl_ms: 4.5}
    - {length: 585, output: 5, step: 5, seconds: 0.031, family: 1, session: 6, flex: true, itl_ms: 4.5}
    - {length: 651, output: 20, step: 5, seconds: 0.075, family: 1, abort_after: 1, session: 6}
    slots: 3
    threshold: 100
    target_ms: 9
    overlapped: true
    tier_tokens: 2500
    cold_wait_s: 0.15
    ttft_ms: 90
    changes:
    - {step: 0, policy: adaptive, budget: 100, cold_wait_s: 3}
    - {step: 14, policy: stock, budget: 100}
    - {step: 17, policy: adaptive, budget: 92, shed_late: true}
    - {step: 30, policy: slots, budget: 84}
    - {step: 32, policy: stock, budget: 76}
    - {step: 52, policy: adaptive, budget: 70, cold_wait_s: 0.15}

a hybrid prompt starts with one token:
  holds: stocks_steps
  scenario:
    shape: {max_model_len: 1024, kv_tokens: 1400, block_size: 64, hybrid: true}
    budget: 70
    seqs: 16
    arrivals:
    - {length: 137, output: 120, step: 1, family: 1}
    - {length: 3, output: 80, step: 12, family: 1}
    - {length: 3, output: 10, step: 3, family: 2}
    - {length: 605, output: 10, step: 6, family: 2, abort_after: 9}
    - {length: 2, output: 80, step: 10, family: 1}
    - {length: 273, output: 80, step: 4, family: 1}
    - {length: 53, output: 80, step: 4, family: 2, abort_after: 1}
    slots: 3
    long_slots: 3
    threshold: 100
    target_ms: 5
    overlapped: true
    stages: 2
    throttle_every: 3

a passer shares an earlier prompt's prefix:
  holds: adaptive_rules
  scenario:
    shape: {max_model_len: 1024, kv_tokens: 1024, block_size: 32}
    budget: 257
    seqs: 2
    arrivals:
    - {length: 513, output: 5, step: 11, seconds: 0.001, session: 0}
    - {length: 478, output: 20, step: 2, seconds: 0.043, session: 1}
    - {length: 573, output: 20, step: 10, seconds: 0.046, family: 1, session: 2}
    - {length: 528, output: 5, step: 14, seconds: 0.029, family: 1, session: 3}
    - {length: 596, output: 20, step: 14, seconds: 0.038, family: 1, session: 3}
    threshold: 100
    target_ms: 9
    overlapped: true
    throttle_every: 2
    cold_wait_s: 0.15

the decodes alone miss a target of their own:
  holds: adaptive_rules
  scenario:
    shape: {max_model_len: 8192, kv_tokens: 9500, block_size: 128}
    budget: 16384
    seqs: 64
    arrivals:
    - {length: 1297, output: 25, flex: true, itl_ms: 9.0}
    - {length: 1759, output: 2, seconds: 0.149, ttft_ms: 540, itl_ms: 36}
    - {length: 939, output: 10, seconds: 0.229, flex: true, itl_ms: 9.0}
    - {length: 1080, output: 5, seconds: 0.385, flex: true, itl_ms: 9.0}
    - {length: 822, output: 2, seconds: 0.402, itl_ms: 9.0}
    target_ms: 18
    slowdown: 3
