//! The brokerd daemon and the `brokerctl` tool, as a library.
