//! `brokerd._native`: the half of the Python package that must be fast or touch raw memory.
//!
//! Futures are polled with the GIL held, and it is released only to sleep and to copy much. The
//! client never calls back under its lock, so the two locks cannot wait for each other. Nothing
//! may rely on the GIL to keep threads apart, since free-threaded Python has none.
//!
//! A module imports only from those before it in its row, and from the rows below:
//!
//! | Layer | Modules |
//! |---|---|
//! | What Python calls | `open`, `loan`, `message`, `endpoint`, `pipe`, `calls`, `tasks`, `objects`, `private`, `process`, `watch`, `commands` |
//! | Payloads | `pickled`, `memory`, `source`, `encode`, `decode` |
//! | What the daemon holds for us | `handle`, `refs` |
//! | Waiting | `pending`, `wait` |
//! | Basics | `lock`, `interpreter`, `msgpack`, `client` |

mod actors;
mod calls;
mod cancellations;
mod client;
mod commands;
mod decode;
mod encode;
mod endpoint;
mod handle;
mod interpreter;
mod loan;
mod lock;
mod memory;
mod message;
mod msgpack;
mod objects;
mod open;
mod pending;
mod pickled;
mod pipe;
mod private;
mod process;
mod refs;
mod settings;
mod source;
mod tasks;
mod wait;
mod watch;

#[pyo3::pymodule(gil_used = false)]
mod _native {
    #[pymodule_export]
    use crate::{
        actors::{
            actor_by_name, actor_exited, create_actor, create_task_process, kill_actor, provide,
        },
        calls::{Call, Channel, Handler, Loading, Service, Stream},
        cancellations::Cancellations,
        client::Client,
        commands::{ctl_main, daemon_main},
        decode::decode_copy,
        encode::Encoded,
        endpoint::{Endpoint, get_any, unbind_all},
        handle::{Handle, Producer},
        loan::Loan,
        memory::Memory,
        message::{Claim, Message},
        objects::{
            Promise, delete_name, fetch, find_ready, ref_by_handle, ref_by_name, store,
            store_and_sum,
        },
        pending::{Notifier, Pending},
        pipe::{HandoffSlots, PipeTransport},
        private::{connect_private, default_socket, digest, run_private},
        process::{open_process, raise_in},
        refs::{Ref, arrived, client_of},
        source::checksum,
        tasks::{
            Function, Task, Worker, count_finished, has_tasks, list_scheduled, summarize_scheduler,
        },
        wait::Later,
        watch::Watch,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const GRACE: f64 = brokerd_client::GRACE.as_secs_f64();
}
