//! shaq's MPMC ring, in a file of shared memory. Its slots have one size, fixed when compiling.

use std::fs::File;
use std::time::Duration;
use std::{hint, thread};

use shaq::mpmc::{Consumer, Producer, minimum_file_size};

use bench_common::{Job, Kind, Result, Transport, payload};

const SIZE: usize = 64;

type Slot = [u8; SIZE];

pub struct Shaq<'a>(pub &'a Job);

impl Shaq<'_> {
    /// Whoever comes first makes the ring.
    fn ring(&self, channel: &str) -> Result<Producer<Slot>> {
        let job = self.0;
        if job.size != SIZE {
            return Err(format!("shaq's slots have {SIZE} bytes, not {}", job.size).into());
        }
        let path = format!("/dev/shm/{}{channel}", job.address);
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        file.lock()?;
        let ring = if file.metadata()?.len() == 0 {
            // SAFETY: under the lock, only one process finds the file empty. Any bytes are a slot.
            unsafe { Producer::create(&file, minimum_file_size::<Slot>(job.depth as usize)) }
        } else {
            // SAFETY: the branch above made the ring, with the same type of slot.
            unsafe { Producer::join(&file) }
        };
        file.unlock()?;
        Ok(ring?)
    }

    fn polls(&self) -> bool {
        self.0.transport == Kind::ShaqPolling
    }
}

impl Transport for Shaq<'_> {
    fn sender(&self, channel: &str) -> Result<impl FnMut(u64) -> Result> {
        let (ring, polls) = (self.ring(channel)?, self.polls());
        Ok(move |sequence| {
            let mut slot = [0; SIZE];
            payload::write(&mut slot, sequence);
            // shaq has no way to sleep until there is room.
            while ring.try_write(slot).is_err() {
                if polls { hint::spin_loop() } else { thread::yield_now() }
            }
            Ok(())
        })
    }

    fn receiver(&self, channel: &str) -> Result<impl FnMut() -> Result<u64>> {
        let ring: Consumer<Slot> = self.ring(channel)?.join_as_consumer();
        let (job, polls) = (self.0, self.polls());
        Ok(move || {
            loop {
                match ring.try_read() {
                    Some(slot) => return payload::read(&slot, job),
                    None if polls => hint::spin_loop(),
                    None => return payload::read(&ring.read_timeout(Duration::MAX)?, job),
                }
            }
        })
    }
}
