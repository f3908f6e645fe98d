"""The names and defaults that locks and their callers agree on. All of them are stored formats."""

VERSION = 1
"""The protocol version of every message and state that uses no later feature."""
CARRY_VERSION = 2
"""The version that knows of leases which are carried over continue-as-new."""
LAB_VERSION = 3
"""The version that knows of readers, priorities, counts, groups, sizes, drains and rate limits."""
NEWEST_VERSION = LAB_VERSION
"""The highest protocol version that this code can read."""

REQUEST_LOCK_SIGNAL_NAME = "request-lock-event"
"""The name of the signal with which a caller asks a lock's workflow for a lease."""
ACQUIRE_LOCK_SIGNAL_NAME = "acquire-lock-event"
"""The name of the signal with which a lock's workflow grants a lease to a caller."""
NOTICE_SIGNAL = "lock-notice-event"
RELEASE_SIGNAL = "release-lock-event"
EXTEND_SIGNAL = "extend-lock-event"
REPORT_SIGNAL = "report-work-event"
REVOKE_SIGNAL = "revoke-lock-event"
MEMBER_SIGNAL = "pool-member-event"
RECALL_SIGNAL = "recall-loan-event"
IN_USE_SIGNAL = "loan-in-use-event"
CLOSED_SIGNAL = "holder-closed-event"
CUSTODY_SIGNAL = "custody-event"
STATUS_QUERY = "status"
REFUSED_MEMBERS_QUERY = "refused-members"
TAKE_UPDATE = "take-tokens"
VALIDITY_MEMO = "temporal-threads.leases"

WORKFLOW_TYPE = "MutexWorkflow"
DEFAULT_TASK_QUEUE = "temporal-threads-locks"
DEFAULT_GRACE_SECONDS = 10
