"""Starting and stopping Ray and Spark, and getting code and data to them."""
