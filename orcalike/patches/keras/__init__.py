"""What orcalike needs of Keras 3 and Keras 2 beyond their public interfaces.

Holds for keras>=3.13,<3.17 and tf_keras>=2.20,<2.23.
"""
