//! Answers `exchange_arrays.py`: takes a label and a matrix, and returns its shape and row sums.

use brokerd_client::{Array, Client, Result};

fn main() -> Result<()> {
    let client = Client::connect_default()?;
    let (matrices, sums) = (client.queue("matrices")?, client.queue("sums")?);

    let label = matrices.get()?;
    let message = matrices.get()?;
    let matrix = message.array()?;
    let &[rows, columns] = matrix.shape() else { panic!("{:?} is no matrix", matrix.shape()) };
    let values = matrix.values::<f32>()?;
    let totals: Vec<f32> = values.chunks(columns).map(|row| row.iter().sum()).collect();

    sums.put([b"sums of ", &*label].concat())?;
    sums.put_value(matrix.shape())?;
    sums.put(Array::new(&[rows], &totals)?)
}
