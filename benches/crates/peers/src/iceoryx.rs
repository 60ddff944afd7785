//! iceoryx2's publish-subscribe with safe overflow off, so that it loses nothing either.

use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;
use std::{hint, thread};

use iceoryx2::prelude::*;
use iceoryx2::service::port_factory::{event, publish_subscribe};

use bench_common::{Job, Kind, Result, Role, Transport, payload};

type Samples = publish_subscribe::PortFactory<ipc::Service, [u8], ()>;

/// With an unlimited wait, fast streams now and then stalled for good.
const LONGEST_WAIT: Duration = Duration::from_millis(1);

pub struct Iceoryx<'a> {
    job: &'a Job,
    node: Node<ipc::Service>,
}

impl<'a> Iceoryx<'a> {
    pub fn open(job: &'a Job) -> Result<Self> {
        set_log_level(LogLevel::Error);
        let mut config = Config::default();
        config.global.prefix = FileName::new(job.address.as_bytes())?;
        config.global.set_root_path(&Path::new(job.directory.as_os_str().as_bytes())?);
        let node = NodeBuilder::new()
            .config(&config)
            .signal_handling_mode(SignalHandlingMode::Disabled)
            .create()?;
        Ok(Self { job, node })
    }

    fn samples(&self, channel: &str) -> Result<Samples> {
        Ok((self.node.service_builder(&channel.try_into()?))
            .publish_subscribe::<[u8]>()
            .payload_alignment(Alignment::new(64).ok_or("64 is no alignment")?)
            .enable_safe_overflow(false)
            .subscriber_max_buffer_size(self.job.depth as usize)
            .subscriber_max_borrowed_samples(1)
            .history_size(0)
            .max_publishers(self.job.producers)
            .max_subscribers(1)
            .open_or_create()?)
    }

    /// The wake-ups of a channel, unless its receiver polls.
    fn events(&self, channel: &str) -> Result<Option<event::PortFactory<ipc::Service>>> {
        if self.job.transport == Kind::Iceoryx2Polling {
            return Ok(None);
        }
        Ok(Some(self.node.service_builder(&channel.try_into()?).event().open_or_create()?))
    }
}

impl Transport for Iceoryx<'_> {
    fn sender(&self, channel: &str) -> Result<impl FnMut(u64) -> Result> {
        let (samples, job) = (self.samples(channel)?, self.job);
        while samples.dynamic_config().number_of_subscribers() == 0 {
            thread::sleep(Duration::from_millis(1));
        }
        let publisher = (samples.publisher_builder())
            .initial_max_slice_len(job.size)
            .max_loaned_samples(1)
            .backpressure_strategy(BackpressureStrategy::RetryUntilDelivered)
            .create()?;
        let notifier =
            self.events(channel)?.map(|events| events.notifier_builder().create()).transpose()?;
        Ok(move |sequence| {
            // Until the subscriber has attached, a full queue drops the sample and does not wait.
            let mut recipients = 0;
            while recipients == 0 {
                let mut sample = publisher.loan_slice_uninit(job.size_of(sequence))?;
                let bytes: *mut [MaybeUninit<u8>] = sample.payload_mut();
                // SAFETY: the loan is ours alone, and mapped memory always has a value.
                payload::write(unsafe { &mut *(bytes as *mut [u8]) }, sequence);
                // SAFETY: every byte has just been written.
                recipients = unsafe { sample.assume_init() }.send()?;
            }
            if let Some(notifier) = &notifier {
                notifier.notify()?;
            }
            Ok(())
        })
    }

    fn receiver(&self, channel: &str) -> Result<impl FnMut() -> Result<u64>> {
        let listener =
            self.events(channel)?.map(|events| events.listener_builder().create()).transpose()?;
        let subscriber = self.samples(channel)?.subscriber_builder().create()?;
        let (job, is_stream) = (self.job, matches!(self.job.role, Role::Consume | Role::Drain));
        Ok(move || {
            loop {
                match (subscriber.receive()?, &listener) {
                    (Some(sample), _) => return payload::read(&sample, job),
                    (None, Some(listener)) if is_stream => {
                        _ = listener.timed_wait(|_| {}, LONGEST_WAIT)?
                    }
                    (None, Some(listener)) => _ = listener.blocking_wait(|_| {})?,
                    (None, None) => hint::spin_loop(),
                }
            }
        })
    }
}
