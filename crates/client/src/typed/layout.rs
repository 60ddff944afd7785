//! What the bytes of plain data mean, so that two programs can tell whether they agree.

use bytemuck::Pod;

/// Plain data that can name its fields. Numbers and arrays can, and [`layout!`](crate::layout) does
/// it for a struct.
pub trait Layout: Pod {
    /// The names, offsets and types of the fields, and of theirs.
    fn layout() -> String;
}

macro_rules! numbers {
    ($($number:ty)*) => {$(
        impl Layout for $number {
            fn layout() -> String {
                stringify!($number).into()
            }
        }
    )*};
}

numbers!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64);

impl<T: Layout, const N: usize> Layout for [T; N]
where
    Self: Pod,
{
    fn layout() -> String {
        format!("[{}; {N}]", T::layout())
    }
}

/// Implements [`Layout`] for a struct, given its fields.
///
/// ```
/// # #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
/// # #[repr(C)]
/// struct Point { x: f32, y: f32 }
/// brokerd_client::layout!(Point { x, y });
/// ```
///
/// A tuple struct's fields are `0`, `1` and so on. Leaving one out does not compile:
///
/// ```compile_fail
/// # #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
/// # #[repr(C)]
/// struct Point { x: f32, y: f32 }
/// brokerd_client::layout!(Point { x });
/// ```
#[macro_export]
macro_rules! layout {
    ($type:ty { $($field:tt),+ $(,)? }) => {
        impl $crate::Layout for $type {
            fn layout() -> ::std::string::String {
                // The closures are never called: they give the compiler the fields' types.
                fn of<S, F: $crate::Layout>(_: fn(&S) -> F) -> ::std::string::String {
                    F::layout()
                }
                let _names_every_field = |it: &Self| Self { $($field: it.$field),+ };
                let mut fields = [$((
                    ::std::mem::offset_of!(Self, $field),
                    ::std::stringify!($field),
                    of(|it: &Self| it.$field),
                )),+];
                fields.sort();
                let fields = fields.map(|(at, name, of)| ::std::format!("{name}: {of} at {at}"));
                ::std::format!("{{{}}}", fields.join(", "))
            }
        }
    };
}
