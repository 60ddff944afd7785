//! A namespace's spill file, as the loop sees it. Two threads move the bytes, so that a read never
//! waits behind a sync.

mod directory;
mod worker;

use std::fs::File;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;

use brokerd_core::{Extent, Transfer, Transferred};

pub(super) use self::directory::{create_file, size_for};
use self::worker::{Order, Worker};

/// The file, once there is one. The thread of the durable queues reads it too.
pub(super) type SharedFile = Arc<OnceLock<File>>;

pub(super) struct Spill {
    worker: Worker,
    /// For the writing thread and the reading one, which start with their first orders.
    orders: [Option<mpsc::Sender<Order>>; 2],
    reports: mpsc::Receiver<Transferred>,
}

impl Spill {
    /// It calls on `waker` after each report.
    pub fn new(arena: Arc<File>, waker: Arc<mio::Waker>) -> Self {
        let (report_to, reports) = mpsc::channel();
        let worker = Worker { arena, file: SharedFile::default(), report_to, waker };
        Self { worker, orders: [None, None], reports }
    }

    pub fn file(&self) -> &SharedFile {
        &self.worker.file
    }

    pub fn transfer(&mut self, number: u64, transfer: Transfer) {
        let reads = matches!(transfer, Transfer::RecallBlock { .. } | Transfer::RecallBytes { .. });
        if let Err(cause) = self.send(reads, Order::Transfer(number, transfer)) {
            self.worker.report([Transferred { number, outcome: Err(cause) }]);
        }
    }

    pub fn free(&mut self, extent: Extent) {
        // At worst the space stays taken until it is used again.
        let _ = self.send(false, Order::Free(extent));
    }

    fn send(&mut self, reads: bool, order: Order) -> Result<(), String> {
        let orders = match &mut self.orders[usize::from(reads)] {
            Some(orders) => orders,
            none => {
                let ((orders, inbox), worker) = (mpsc::channel(), self.worker.clone());
                let name = if reads { "brokerd-recall" } else { "brokerd-spill" };
                let thread =
                    thread::Builder::new().name(name.into()).spawn(move || worker.run(&inbox));
                thread.map_err(|cause| format!("cannot start a thread: {cause}"))?;
                none.insert(orders)
            }
        };
        orders.send(order).map_err(|_| "its thread has ended".into())
    }

    pub fn next_report(&self) -> Option<Transferred> {
        self.reports.try_recv().ok()
    }

    pub fn await_report(&self) -> Transferred {
        self.reports.recv().expect("this has a sender of its own")
    }
}
